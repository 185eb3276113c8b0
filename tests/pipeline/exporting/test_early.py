"""Validation and conversion share a decode, and neither's result shows it."""

import random
import shutil
from collections import Counter

import av
import pytest

from molmo_assets.compute.executor import TaskFailure
from molmo_assets.demo.sample import FRANKA
from molmo_assets.pipeline.exporting import early
from molmo_assets.transforms import views
from molmo_assets.video.pyav import PyAVDecoder
from tests.support.commands import Project
from tests.support.town import house_of
from tests.support.truth import WRIST
from tests.support.village import as_a_trainer_sees

WINDOWS = [{"format": "webdataset", "buffer": "3"}]


class Inline:
    def __init__(self, crashes_in=None):
        self.crashes_in = crashes_in

    def map(self, function, tasks, **_):
        crashes = getattr(function, "func", function) is self.crashes_in
        return (TaskFailure(False, "Segmentation fault") if crashes else function(task) for task in tasks)


def scramble(video, chance):
    """With no zeros, so that only a decoder can tell."""
    with av.open(video) as container:
        entries = [(each.pos, each.size) for each in container.streams.video[0].index_entries if each.size > 40]
    start, size = chance.choice(entries[1:])
    with video.open("r+b") as file:
        file.seek(start + 8)
        file.write(bytes(chance.randrange(4, 256) for _ in range(size - 8)))


@pytest.fixture(scope="module")
def keys(town_root, tmp_path_factory):
    root, chance = tmp_path_factory.mktemp("scrambled"), random.Random(0)
    for number in range(3):
        house = shutil.copytree(house_of(town_root, number), root / FRANKA / "part0/train" / f"house_{number}")
        for video in sorted(house.glob(f"*_{WRIST}_batch*")) if number else ():
            scramble(video, chance)
    return {"source": {"folder": str(root), "settle_seconds": 0}, "cameras": [WRIST]}


def results(project):
    verdicts = {row["episode_id"]: (row["reason"], row["detail"]) for row in project.catalog()}
    return verdicts, as_a_trainer_sees(project.export("webdataset").parent)


@pytest.fixture(scope="module")
def apart(keys, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("apart"))
    project.bare(Inline(), **keys, exports=[])
    project.bare(Inline(), **keys, exports=WINDOWS)
    return results(project)


def test_a_sound_video_is_decoded_once_and_a_damaged_one_gets_the_same_verdict(project, keys, apart, monkeypatch):
    decodes = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            decodes[arguments[-1].path] += WRIST + "_batch" in arguments[-1].path.name
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for place in ((views, "decoded_frames"), (PyAVDecoder, "stored_frames"), (PyAVDecoder, "scan")):
        count(*place)
    project.bare(Inline(), **keys, exports=WINDOWS)
    assert results(project) == apart
    reasons = Counter(reason for reason, _ in apart[0].values())
    assert reasons["video_damaged"] >= 2
    assert Counter((+decodes).values()) == {1: reasons[None], 2: reasons["video_damaged"]}
    assert not list(project.home.rglob(".converting-*"))


def test_a_crash_in_the_shared_task_is_not_held_against_the_episode(project, keys, apart):
    project.bare(Inline(crashes_in=early._judge_and_convert), **keys, exports=WINDOWS)
    assert results(project) == apart


def test_a_blocked_shard_keeps_no_conversions(project, keys):
    project.bare(Inline(), goes_on=True, **keys, exports=WINDOWS, validate={"max_invalid": 0.01})
    assert project.status()["state"] != "up to date"
    assert not list(project.home.rglob(".converting-*/*"))
