from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.episode import Camera
from molmo_assets.errors import BadEpisode


def camera(focal=300.0, cx=240.0, cy=240.0, pose=None):
    intrinsics = np.array([[[focal, 0, cx], [0, focal, cy], [0, 0, 1]]])
    return Camera("wrist", Path("v.mp4"), None, intrinsics, np.eye(4)[None] if pose is None else pose[None])


def test_intrinsics_of_a_square_picture_are_scaled_to_the_video():
    assert camera().intrinsics(624, 352).tolist() == [pytest.approx([220, 220, 312, 176])]


@given(st.floats(50, 2000), st.integers(16, 2000), st.integers(16, 2000))
def test_intrinsics_that_are_already_right_stay_as_they_are(focal, width, height):
    right = [focal, focal, width / 2, height / 2]
    assert camera(focal, width / 2, height / 2).intrinsics(width, height).tolist() == [pytest.approx(right)]


def test_a_render_that_the_writer_stretched_has_a_scale_for_each_axis():
    right = [pytest.approx([400, 408.89, 320, 184], abs=0.01)]
    assert camera(400, 320, 180).intrinsics(640, 368).tolist() == right
    assert replace(camera(400 * 480 / 360), render_size=(640, 360)).intrinsics(640, 368).tolist() == right
    assert camera(400, 250, 160).intrinsics(512, 320).tolist() == [pytest.approx([409.6, 400, 256, 160])]


def test_a_camera_of_zeros_or_a_mirrored_one_is_refused():
    with pytest.raises(BadEpisode, match="no usable intrinsics"):
        camera(cy=0).intrinsics(624, 352)
    with pytest.raises(BadEpisode, match="not rigid"):
        camera(pose=np.diag([1.0, -1, 1, 1])).camera_from_world()
