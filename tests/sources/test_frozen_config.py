import base64
import collections
import enum
import os
import pathlib
import pickle

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.sources.molmobot.frozen_config import Config, load_frozen_config


class Mode(enum.Enum):
    FAST = "fast"


class Robot(pydantic.BaseModel, arbitrary_types_allowed=True):
    name: str = "rby1m"
    home: np.ndarray = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    gain: object = np.float64(2.5)
    model: pathlib.Path = pathlib.Path("robots/rby1.xml")
    mode: Mode = Mode.FAST
    limits: dict = collections.OrderedDict(arm=1)


def load(thing, protocol=4):
    return load_frozen_config(base64.b64encode(pickle.dumps(thing, protocol)).decode())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_fields_arrays_and_paths_come_through(protocol):
    robot = pickle.loads(pickle.dumps(load({"robot": Robot()}, protocol)["robot"]))
    assert (robot.name, robot.gain, str(robot.model), robot.limits) == ("rby1m", 2.5, "robots/rby1.xml", {"arm": 1})
    assert robot.home.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert robot.mode.args == ("fast",)


@pytest.mark.parametrize("call", ["mkdir", "numpy", "pathlib", "eval"])
def test_nothing_that_the_file_names_is_run(tmp_path, call):
    target = tmp_path / "made.npy"
    calls = {
        "mkdir": (os.mkdir, (str(target),)),
        "numpy": (np.save, (str(target), [1])),
        "pathlib": (pathlib.Path.touch, (target,)),
        "eval": (eval, (f"open({str(target)!r}, 'w').close()",)),
    }
    thing = type("Thing", (), {"__reduce__": lambda _: calls[call]})()
    assert isinstance(load(thing), Config)
    assert not target.exists()
    pickle.loads(pickle.dumps(thing))
    assert target.exists()


def test_an_array_of_objects_is_left_empty():
    assert load(np.array([{"a": 1}], dtype=object)).size == 0


def test_a_huge_memo_slot_is_refused():
    assert load_frozen_config(base64.b64encode(b"\x80\x04K\x01r\xff\xff\xff\x7f.").decode()) is None


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_a_damaged_pickle_never_raises_or_alters_the_stand_in(position, byte):
    content, before = bytearray(pickle.dumps(Robot(), 4)), dict(vars(Config))
    content[position % len(content)] = byte
    load_frozen_config(base64.b64encode(content).decode())
    assert dict(vars(Config)) == before
