import io
import json

import numpy as np
import pytest

from tests.support import truth
from tests.support.commands import TWO_CAMERAS, convert
from tests.support.truth import SHOULDER, STORED, WRIST


@pytest.mark.parametrize(
    ("flags", "size", "stride", "aspect"),
    [
        (["--video", "transcode"], (106, 188), 1, "16_9"),
        (["--resize", "192x256"], (192, 256), 1, "4_3"),
        (["--frame-stride", 3, "--crop", "0,6,0,0"], (100, 188), 3, "16_9"),
    ],
)
def test_frames_actions_cameras_and_depth_stay_together_through_a_transcode(
    house, tmp_path, flags, size, stride, aspect
):
    convert(house, tmp_path, "cosmos", *TWO_CAMERAS, "--depth", *flags)
    (plain,) = truth.read_cosmos(tmp_path / f"aspect_ratio_{aspect}")
    (deep,) = truth.read_cosmos(
        tmp_path / f"aspect_ratio_{aspect}-depth", ("video", "metas", "camera", "action", "depth")
    )
    times = range(0, 58, stride)
    for sample, place in ((deep, truth.WRIST_PLACE), (plain, truth.SHOULDER_PLACE)):
        frames, metas, lines = (
            truth.decode(sample["video"]),
            json.loads(sample["metas"]),
            np.loadtxt(io.BytesIO(sample["camera"])),
        )
        assert [truth.read_mark(frame) for frame in frames] == [(5, place, t) for t in times]
        assert (metas["nb_frames"], metas["height"], metas["width"]) == (len(times), *size) == np.shape(frames)[:3]
        assert metas["framerate"] == pytest.approx(1000 / 66 / stride)
        np.testing.assert_array_equal(
            np.load(io.BytesIO(sample["action"])), STORED[5].actions(house)[::stride].astype("f4")
        )
        errors = truth.landmark_errors(frames, (truth.pose_matrix(*line[4:]) for line in lines), lines[:, :4])
        assert np.median(errors) < 0.8 * max(1, size[0] / 106)  # In the pixels that were rendered.

    depth = next(iter(np.load(io.BytesIO(deep["depth"])).values()))
    assert depth.shape == (len(times), *size)
    assert [truth.read_mark(frame, threshold=0.3) for frame in depth] == [(5, truth.WRIST_PLACE, t) for t in times]
    stored = truth.metres(truth.decode(STORED[5].video(house, f"{WRIST}_depth"))[0]).astype(np.float32)
    assert np.abs(np.unique(depth[0])[:, None] - np.unique(stored)).min(axis=1).max() < 1e-6  # No blended values.
    line = np.loadtxt(io.BytesIO(deep["camera"]))[0]
    floor, pose = np.array([0.36, 0.12, 0, 1]), truth.pose_matrix(*line[4:])
    x, y = truth.project(floor, pose, *line[:4]).astype(int)
    assert depth[0, y, x] == pytest.approx((pose @ floor)[2], abs=0.015)


def test_the_post_training_folder(house, tmp_path):
    report = convert(house, tmp_path, "cosmos", *TWO_CAMERAS, "--layout", "folder")
    videos = sorted((tmp_path / "videos").iterdir())
    assert [video.read_bytes() for video in videos] == [
        STORED[5].video(house, name).read_bytes() for name in (SHOULDER, WRIST)
    ]
    assert {(tmp_path / "metas" / f"{video.stem}.txt").read_text() for video in videos} == {
        "Pick up the mug and put it in the bowl"
    }
    assert "would silently drop 2 of 2 clips: they are too short" in report["warnings"][-1]
