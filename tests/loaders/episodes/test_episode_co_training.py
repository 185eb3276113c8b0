"""EpisodeDataset on data sets that LeRobot itself wrote, alone and mixed with houses."""

from collections import Counter

import numpy as np
import pytest

from molmo_assets import EpisodeDataset
from molmo_assets.core.errors import UsageError
from tests.support import recorded
from tests.support.hubs import FaultyHub
from tests.support.truth import SHOULDER, STORED, WRIST, read_joint_mark, read_mark


@pytest.fixture(scope="module")
def data_sets(made_once):
    return made_once("recorded", recorded.unpack)


def mark_of(picture):
    return read_mark(picture[:48])  # Their bar code is taller than ours.


@pytest.mark.parametrize("kind", recorded.KINDS)
def test_each_row_comes_once_with_its_own_pictures(data_sets, kind):
    seen = []
    for sample in (
        s for rank in range(2) for s in EpisodeDataset(data_sets / kind, history=2, horizon=2, rank=rank, world_size=2)
    ):
        serial, step = read_joint_mark(sample["state"][-1, 0])
        assert (sample["step"], read_joint_mark(sample["action"][0, 0])) == (step, (serial, step + 1))
        assert sample["instruction"] == (recorded.WIPE if serial % 3 == 2 else recorded.PUT)
        for name, place in recorded.CAMERAS.items():
            assert list(map(mark_of, sample["images"][name])) == [
                (serial, place, max(0, step - 1)),
                (serial, place, step),
            ]
        seen.append((serial, step))
    assert sorted(seen) == [(serial, step) for serial, length in enumerate(recorded.LENGTHS) for step in range(length)]


@pytest.mark.parametrize("kind", ["3.0-av1", "2.1-h264"])
def test_one_on_the_hub_gives_the_same_samples(data_sets, kind, tmp_path, monkeypatch):
    def facts(source):
        samples = EpisodeDataset(source, cache_dir=tmp_path)
        return sorted(
            (each["state"].tobytes(), each["action"].tobytes(), each["images"]["wrist"].tobytes()) for each in samples
        )

    with FaultyHub("me/cubes", data_sets / kind) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        assert facts("me/cubes") == facts(data_sets / kind)


def test_poses_that_it_lacks_are_refused_at_once(data_sets):
    with pytest.raises(UsageError, match="camera front has no poses"):
        EpisodeDataset(data_sets / "3.0-av1", poses=True, on_error="skip")


def test_houses_are_mixed_in_only_once_they_are_like_the_data_set(data_sets, sample_houses):
    mine, simulated = data_sets / "3.0-av1", {"path": sample_houses, "split": "val"}
    with pytest.raises(UsageError, match=r"would mix the action .* with `like` and `map`"):
        EpisodeDataset([mine, simulated])
    joints = ["arm_0", "arm_1", "arm_2", {"from": "gripper_0", "scale": 100 / 255}]
    cameras = {
        f"observation.images.{name}": {"from": ours, "fit": "stretch"}
        for name, ours in (("front", SHOULDER), ("wrist", WRIST))
    }
    like = {"like": mine, "map": cameras | {"observation.state": joints, "action": joints}}
    dataset = EpisodeDataset([mine, simulated | like], weights=[1, 1], size=(48, 96), horizon=4)
    assert (dataset.action_names, dataset.fps) == (recorded.JOINTS, 30)
    counts, actions = Counter(), STORED[8].actions(sample_houses)[:, [0, 1, 2, 7]] * [1, 1, 1, 100 / 255]
    for sample in dataset:
        serial, step = read_joint_mark(sample["state"][0, 0])
        assert mark_of(sample["images"]["wrist"][0]) == (serial, 4 if serial == 8 else 1, step)
        if serial == 8:  # At 30 fps, each of its steps lasts two rows.
            rows = np.minimum((sample["step"] + np.arange(4)) // 2, len(actions) - 1)
            assert np.allclose(sample["action"], actions[rows], atol=1e-4)
        counts[serial == 8] += 1
    assert abs(counts[True] - counts[False]) <= 2 and counts.total() == len(dataset)
