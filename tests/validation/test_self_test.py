"""A library that is broken is never taken for broken data."""

import json
import os
import shutil

import pytest

from molmo_assets.sources.molmobot import h5
from molmo_assets.sources.molmobot.checks import describe_file, judge_episode
from molmo_assets.validation.checks import Rules
from tests.support.commands import start_cli
from tests.support.radym import Marked
from tests.support.truth import STORED

FAULTS = {
    "an argument that is gone": "import av\ndef refuse(*_, **__): raise TypeError('unexpected keyword')\nav.open = refuse",
    "an error like damage's": "import av\ndef refuse(*_, **__): raise av.InvalidDataError(1, 'Invalid data')\nav.open = refuse",
    "a crash": "import av, os\nav.open = lambda *_, **__: os.abort()",
    "no h5 filter": "import h5py\ndef refuse(*_): raise OSError('no filter')\nh5py.Dataset.__getitem__ = refuse",
}


def with_fault(fault, folder, *arguments):
    """Every Python process of the command starts with its library spoilt."""
    (folder / "sitecustomize.py").write_text(FAULTS[fault])
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    process = start_cli(*arguments, "--json", env=os.environ | {"PYTHONPATH": path})
    out, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (1, False), err
    return json.loads(out)


@pytest.mark.parametrize("fault", FAULTS)
def test_validation_stops_and_blames_no_episode(house, tmp_path, fault):
    root = shutil.copytree(house, tmp_path / "houses")
    before = STORED[5].h5(root).read_bytes()
    assert "your data is not at fault" in with_fault(fault, tmp_path, "validate", root)["error"]
    assert STORED[5].h5(root).read_bytes() == before


def test_a_run_stops_before_it_judges_a_clip(project):
    Marked(1).write(project.folder / "clips")
    recipe = project.recipe(source={"folder": "clips", "format": "radym", "configs": None})
    report = with_fault("an argument that is gone", project.folder, "run", recipe, "--home", project.home)
    assert "The decoder pyav fails on a sample that is known to be sound (TypeError" in report["error"]
    assert not list(project.home.rglob("verdicts"))


@pytest.mark.parametrize("fault", ["an argument that is gone", "a crash"])
def test_doctor_really_decodes(tmp_path, fault):
    findings = with_fault(fault, tmp_path, "doctor", "--home", tmp_path / "home")["findings"]
    assert [(each["check"], each["subject"]) for each in findings if each["state"] == "broken"] == [("decoder", "pyav")]


def test_a_bug_that_one_episode_brings_out_is_called_ours(house, monkeypatch):
    file = STORED[5].batch.file(house)
    verdict = describe_file(file, Rules()).episodes[1]
    monkeypatch.setattr(h5, "scene_of", lambda fields: fields.misspelt)
    found = judge_episode(file, verdict, Rules())
    assert (found.reason, "molmo-assets failed on traj_1 (AttributeError" in found.detail) == ("reader_error", True)
