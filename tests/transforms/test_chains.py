"""After any chain of transforms, every reader pairs each bar-coded frame with its own state and action."""

import os
from itertools import groupby

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st

from molmo_assets import MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses
from tests.support import truth
from tests.support.commands import Project
from tests.support.lerobot import Reader
from tests.support.pairing import READERS, Truth, comparable
from tests.support.templates import numbers, write_template
from tests.support.truth import SHOULDER, WRIST, Stored

BATCH = SampleBatch(FRANKA, "train", 0, 1, "1_of_1", (Motion(21, steps=26, scale=0.16),))
CODE = """
def cut(episode, start, end):
    return episode.select(range(start, len(episode) - end)) if len(episode) > 9 else episode

def without_third(episode):
    return episode.select(step for step in range(len(episode)) if step != 2)
"""
DROP, DELTAS = {"use": "mine:without_third"}, {"use": "delta_actions"}
BUILT_IN = [{"use": name} for name in ("scale_gripper", "rotations_6d", "paraphrase", "delta_actions")]
TRIM = {"use": "trim_idle", "tolerance": 0.25, "wait_s": 0}  # The sample never rests, so this has to be coarse.
TRANSFORMS = st.sampled_from([*BUILT_IN, TRIM, DROP]) | st.fixed_dictionaries(
    {"use": st.just("mine:cut"), "start": st.integers(0, 3), "end": st.integers(0, 2)}
)
VECTORS = [{"action": "joint_pos", "state": "joints"}, {"action": "ee_pose", "state": "end_effector"}]


@pytest.fixture(scope="module")
def run(tmp_path_factory, made_once, executor):
    """All runs share a home, which validates once."""
    houses = made_once("one-episode", lambda root: write_houses(root, [BATCH], executor, Progress()))
    project = Project(tmp_path_factory.mktemp("chains"))
    (project.folder / "mine.py").write_text(CODE)
    arm = numbers([f"arm_{number}" for number in range(7)])
    write_template(project.folder / "mine", 30, features={"observation.state": arm, "action": arm})

    def run(**keys):
        project.bare(executor, source={"folder": str(houses)}, cameras=[WRIST, SHOULDER], **keys)
        return project

    run.truth = Truth(Stored(BATCH, 0), houses)
    return run


@settings(max_examples=200 if os.environ.get("STRESS") else 4, phases=(Phase.explicit, Phase.generate))
@given(st.lists(TRANSFORMS, min_size=1, max_size=5), st.sampled_from(VECTORS), st.integers(1, 3))
@example([TRIM, *BUILT_IN], VECTORS[1], 1)
@example([BUILT_IN[0], DROP, BUILT_IN[1], TRIM], VECTORS[0], 2)
def test_each_frame_keeps_its_own_state_and_action(run, chain, vectors, stride):
    has_deltas = DELTAS in chain
    assume(not (has_deltas and DROP in chain))
    drawn = vectors | {"frame_stride": 1 if has_deltas else stride}
    readers = {name: each for name, each in READERS.items() if each.takes_deltas or not has_deltas}
    exports = [
        each.export | {"name": name} | {key: drawn[key] for key in each.follows}
        for name, each in readers.items()
        if each.export
    ]
    project, kept = run(transforms=chain, exports=exports), {}
    for name, reader in readers.items():
        steps = []
        for row in reader.read(project, name):
            serial, camera, step = truth.read_mark(row.picture)
            assert (serial, camera, bool(row.state or row.action)) == (21, truth.WRIST_PLACE, True)
            for found, right in ((row.state, run.truth.state(step)), (row.action, run.truth.action(step))):
                found = comparable(found)
                assert found == pytest.approx({key: right[key] for key in found}, abs=2e-6), (name, step)
            steps.append(step)
        steps = [step for step, _ in groupby(steps)] if name == "like" else steps  # It has twice our rate.
        kept[name] = steps[:: 1 if "frame_stride" in reader.follows else drawn["frame_stride"]]
    assert kept == dict.fromkeys(kept, sorted(set(kept["lerobot"])))
    assert kept["lerobot"][0] > 0 or TRIM not in chain


@pytest.mark.parametrize(
    ("export", "words"),
    [
        ({"format": "lerobot", "preset": "openpi"}, "makes deltas itself"),
        ({"format": "lerobot", "state": "aligned"}, "makes deltas itself"),
        ({"format": "radym", "frame_stride": 2}, "would drop steps of its relative action"),
    ],
)
def test_deltas_are_refused_where_they_would_be_wrong(run, export, words):
    with pytest.raises(MolmoAssetsError, match=words):
        run(transforms=["delta_actions"], exports=[export])


def test_an_export_says_what_its_numbers_now_are(run):
    export = {"format": "lerobot", "action": "ee_pose", "features": ["end_effector"]}
    project = run(transforms=[*BUILT_IN[:2], {"use": "paraphrase", "seed": 1}, DELTAS], exports=[export])
    data, document = Reader(project.export("lerobot")), project.document("lerobot")
    assert data.info["features"]["action"]["names"][-2:] == ["arm_delta_r12", "gripper_closure_0"]
    assert data.info["features"]["end_effector.tcp"]["names"][2:4] == ["z", "r00"]
    for stats in (data.stats["action"], document["groups"][0]["stats"]["action"]):
        np.testing.assert_allclose(stats["max"], np.max([row["action"] for row in data.rows], axis=0), atol=1e-6)
    for words in ("grippers go from 0", "less the measured position", "first two rows"):
        assert (words in str(document["conventions"]), words in (data.root / "README.md").read_text()) == (True, True)
    assert "grippers as stored" not in str(document["conventions"])
    (row,) = pq.read_table(data.root / "episodes.parquet").to_pylist()
    assert [row["instruction"]] == data.tasks != [project.catalog()[0]["instruction"]]


def test_built_in_columns_reach_the_catalog_and_a_filter(run):
    columns = ["jerk", "gripper_chatter", "retries", "frozen_camera"]
    project = run(columns=columns, select={"where": "jerk > 0 AND frozen_camera < 1"}, exports=[])
    assert project.query("SELECT valid, gripper_chatter, retries FROM episodes") == [
        {"valid": True, "gripper_chatter": 0, "retries": None}
    ]
