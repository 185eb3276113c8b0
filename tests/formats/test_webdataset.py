import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.support import truth
from tests.support.commands import TWO_CAMERAS, convert
from tests.support.truth import SHOULDER, STORED, WRIST
from tests.support.windows import read_windows

PLACES = [truth.WRIST_PLACE, truth.SHOULDER_PLACE]
LAST = 55
"""Serial 5 has 58 steps, so this is the last frame with an action."""


def picture(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def arrays(content):
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def by_time(sample, label):
    """The pickled dicts of all cameras, as one."""
    members = sample[label].values()
    return {
        at: value
        for each in members
        for at, value in np.load(io.BytesIO(each), allow_pickle=True)["data"].item().items()
    }


def pinhole(matrix):
    return matrix[[0, 1, 0, 1], [0, 1, 2, 2]]


def test_every_frame_sits_with_its_own_action_pose_and_time_also_in_padding(house, tmp_path):
    report = convert(
        house, tmp_path, "webdataset", *TWO_CAMERAS, "--buffer", "19s15pf2_pad", "--horizon", 4, "--samples-per-file", 3
    )
    samples, actions = read_windows(tmp_path), STORED[5].actions(house).astype(np.float32)
    assert (report["episodes"], report["invalid"], len(list(tmp_path.glob("*.tar")))) == (1, 1, 2)
    assert [min(sample["rgb"]) for sample in samples] == [(-2, 0), (13, 0), (28, 0), (43, 0)]
    extrinsics = [STORED[5].array(house, f"obs/sensor_param/{name}/extrinsic_cv") for name in (WRIST, SHOULDER)]
    for sample in samples:
        start = min(sample["rgb"])[0]
        times = {(t, cam) for t in range(start, start + 20) for cam in (0, 1)}
        values = {label: by_time(sample, label) for label in ("pose", "intrinsics", "timestep", "time_cam", "is_pad")}
        assert all(each.keys() == times for each in (sample["rgb"], sample["language"], *values.values()))
        assert (list(sample["pose"]), list(sample["action"])) == ([(start, 0), (start, 1)], [(start, 0)])
        for t, cam in times:
            real = min(max(t, 0), LAST)
            assert truth.read_mark(picture(sample["rgb"][t, cam])) == (5, PLACES[cam], real)
            np.testing.assert_allclose(values["pose"][t, cam][:3], extrinsics[cam][real], atol=1e-5)
            assert (values["timestep"][t, cam], tuple(values["time_cam"][t, cam])) == (t, (t, cam))
            assert values["is_pad"][t, cam] == (t != real)
        for (t, _), chunk in by_time(sample, "action").items():
            rows = [min(max(t + ahead, 0), LAST) for ahead in range(4)]
            np.testing.assert_array_equal(chunk["action"], actions[rows])
            assert chunk["is_pad"].tolist() == [row != t + ahead for ahead, row in enumerate(rows)]
            assert truth.read_joint_mark(chunk["action"][0, 0]) == (5, rows[0] + 1)
        assert arrays(sample["language"][start, 1])["prompt"] == "Pick up the mug and put it in the bowl"


def test_jpegs_keep_the_videos_colours(house, tmp_path):
    convert(house, tmp_path, "webdataset", *TWO_CAMERAS)
    (sample,) = read_windows(tmp_path)
    assert len(sample["rgb"]) == 2 * (LAST + 1)
    jpeg, source = picture(sample["rgb"][9, 1]).astype(int), truth.decode(STORED[5].video(house, SHOULDER))[9]
    assert np.abs(jpeg - source).mean() < 4
    assert np.median(jpeg[2, 2:5]) <= 2  # The first cell of the mark is black, not video's 16.


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ([], (106, 188)),
        (["--resize", "-1x320"], (180, 320)),
        (["--crop", "9,4,31,10", "--resize", "128x128"], (128, 128)),
    ],
)
def test_intrinsics_follow_resize_and_crop(house, tmp_path, flags, size):
    convert(house, tmp_path, "webdataset", *TWO_CAMERAS, *flags)
    (sample,) = read_windows(tmp_path)
    poses, intrinsics = by_time(sample, "pose"), by_time(sample, "intrinsics")
    for cam in (0, 1):
        times = [at for at in poses if at[1] == cam]
        frames = [picture(sample["rgb"][at]) for at in times]
        assert frames[0].shape[:2] == size
        errors = truth.landmark_errors(frames, map(poses.get, times), (pinhole(intrinsics[at]) for at in times))
        assert np.median(errors) < 0.8


def test_lowdim_needs_no_pickle_and_a_stride_keeps_the_episodes_own_times(house, tmp_path):
    flags = ["--cameras", WRIST, "--lowdim", "--depth", "--frame-stride", 3, "--buffer", "7_cl1_pad", "--horizon", 2]
    convert(house, tmp_path, "webdataset", *flags)
    # Without its short video, serial 4 is valid too, and comes first.
    samples, stored = read_windows(tmp_path)[-3:], truth.decode(STORED[5].video(house, f"{WRIST}_depth"))
    assert [t for sample in samples for t, _ in sample["rgb"]] == list(range(0, 72, 3))
    for sample in samples:
        assert sample.keys() == {"rgb", "depth", "lowdim"}
        for (t, cam), content in sample["lowdim"].items():
            row, real = arrays(content), min(t, 51)
            assert (
                truth.read_mark(picture(sample["rgb"][t, cam]))[2] == truth.read_joint_mark(row["state"][0])[1] == real
            )
            assert [truth.read_joint_mark(joint)[1] for joint in row["action"][:, 0]] == [
                real + 1,
                real + 1 + (t == real),
            ]
            assert (row["timestep"], row["is_pad"], row["action_is_pad"][0]) == (t, t != real, t != real)
            np.testing.assert_allclose(arrays(sample["depth"][t, cam])["depth"], truth.metres(stored[real]), atol=1e-6)


def test_the_data_set_is_named_as_the_reference_writer_names_it(house, tmp_path):
    convert(house, tmp_path, "webdataset", "--name", "droid", "--buffer", "40s10", "--resize", "-1x32")
    (group,) = json.loads((tmp_path / "export.json").read_text())["groups"]
    assert group["dataset_name"] == "droid_buf[40s10]-ctx[0,40]_cam[ALL]_resi[-1,32]-train"


def test_an_episode_too_short_for_any_window_is_counted_and_named(house, tmp_path):
    report = convert(house, tmp_path, "webdataset", "--cameras", WRIST, "--buffer", "52_fixed")
    assert (report["episodes"], report["skipped"]) == (1, 1)
    assert "traj_0: its 50 frames give no window of '52_fixed'" in report["warnings"][0]
    assert "fits no episode" in convert(house, tmp_path, "webdataset", "--buffer", "400_fixed", status=2)["error"]
    assert len(read_windows(tmp_path)) == 1


def test_action_stats_cover_every_row_that_a_chunk_can_hold(house, tmp_path):
    convert(house, tmp_path, "webdataset", "--frame-stride", 5)
    (group,) = json.loads((tmp_path / "export.json").read_text())["groups"]
    assert group["stats"]["action"]["max"] == STORED[5].actions(house).max(axis=0).tolist()
    assert (group["stats"]["action"]["count"], group["stats"]["state"]["count"]) == (56, 12)
