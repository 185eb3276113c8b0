from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.vectors import Vectors
from molmo_assets.sources.molmobot.intrinsics import StoredIntrinsics


def camera(focal=300.0, cx=240.0, cy=240.0, pose=None, render_size=None):
    intrinsics = np.array([[[focal, 0, cx], [0, focal, cy], [0, 0, 1]]])
    return Camera(
        "wrist",
        Path("v.mp4"),
        intrinsics=StoredIntrinsics(intrinsics, render_size),
        world_from_camera=np.eye(4)[None] if pose is None else pose[None],
    )


def test_intrinsics_of_a_square_picture_are_scaled_to_the_video():
    assert camera().intrinsics_for(624, 352).tolist() == [pytest.approx([220, 220, 312, 176])]


@given(st.floats(50, 2000), st.integers(16, 2000), st.integers(16, 2000))
def test_intrinsics_that_are_already_right_stay_as_they_are(focal, width, height):
    right = [focal, focal, width / 2, height / 2]
    assert camera(focal, width / 2, height / 2).intrinsics_for(width, height).tolist() == [pytest.approx(right)]


def test_a_render_that_the_writer_stretched_has_a_scale_for_each_axis():
    right = [pytest.approx([400, 408.89, 320, 184], abs=0.01)]
    assert camera(400, 320, 180).intrinsics_for(640, 368).tolist() == right
    assert camera(400 * 480 / 360, render_size=(640, 360)).intrinsics_for(640, 368).tolist() == right
    assert camera(400, 250, 160).intrinsics_for(512, 320).tolist() == [pytest.approx([409.6, 400, 256, 160])]


def test_a_camera_of_zeros_or_a_mirrored_one_is_refused():
    with pytest.raises(BadEpisode, match="no usable intrinsics"):
        camera(cy=0).intrinsics_for(624, 352)
    with pytest.raises(BadEpisode, match="not rigid"):
        camera(pose=np.diag([1.0, -1, 1, 1])).camera_from_world()


def numbered(steps):
    rows = Vectors(np.arange(steps, dtype=float)[:, None], ("arm_0",))
    ref = EpisodeRef("Config", "train", 0, "house_7", "1_of_2", 3)
    return Episode(
        ref=ref,
        frames=range(steps),
        last_frames=[steps],
        cameras={},
        states={"joints": rows},
        actions={"joint_pos": rows},
    )


@given(st.data())
def test_selecting_twice_keeps_frames_states_and_actions_together(data):
    episode, kept = numbered(12), list(range(12))
    for _ in range(2):
        steps = sorted(data.draw(st.sets(st.integers(0, len(kept) - 1), min_size=1)))
        episode, kept = episode.select(steps), [kept[step] for step in steps]
    columns = (each.values[:, 0].tolist() for each in (episode.states["joints"], episode.actions["joint_pos"]))
    assert [list(episode.frames), *columns] == [kept] * 3
    assert (episode.video_length, bool(episode.last_frames)) == (13, len(kept) == 12)


@pytest.mark.parametrize("steps", [[1, 0], [1, 1], [-1], [12]])
def test_steps_out_of_order_or_range_are_refused(steps):
    with pytest.raises(ValueError, match="must ascend"):
        numbered(12).select(steps)
