from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.episode import Camera, category_of
from molmo_assets.errors import BadEpisode


def camera(focal=300.0, cx=240.0, cy=240.0, pose=None):
    intrinsics = np.array([[[focal, 0, cx], [0, focal, cy], [0, 0, 1]]])
    return Camera("wrist", Path("v.mp4"), None, intrinsics, np.eye(4)[None] if pose is None else pose[None])


@pytest.mark.parametrize(
    ("name", "category"),
    [
        (f"tomato_{'a1' * 16}_1_0_6", "tomato"),
        (f"Coffee_Mug_{'0' * 32}_1_0_6", "coffee_mug"),
        (f"place_receptacle/bowl_{'f' * 32}", "bowl"),
        ("Bowl_12", "bowl"),
        (None, None),
    ],
)
def test_category_of_an_asset(name, category):
    assert category_of(name) == category


def test_intrinsics_of_a_square_picture_are_scaled_to_the_video():
    assert camera().intrinsics(624, 352).tolist() == [pytest.approx([220, 220, 312, 176])]


@given(st.floats(50, 2000), st.integers(16, 2000), st.integers(16, 2000))
def test_intrinsics_that_are_already_right_stay_as_they_are(focal, width, height):
    right = [focal, focal, width / 2, height / 2]
    assert camera(focal, width / 2, height / 2).intrinsics(width, height).tolist() == [pytest.approx(right)]


def test_a_camera_of_zeros_or_a_mirrored_one_is_refused():
    with pytest.raises(BadEpisode, match="no usable intrinsics"):
        camera(cy=0).intrinsics(624, 352)
    with pytest.raises(BadEpisode, match="not rigid"):
        camera(pose=np.diag([1.0, -1, 1, 1])).camera_from_world()
