from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from molmo_assets.episode import Camera, Episode, Scene, category_of
from molmo_assets.errors import BadEpisode
from molmo_assets.geometry import quaternions_xyzw
from molmo_assets.keys import EpisodeKey
from molmo_assets.vectors import action_vectors, state_vectors
from tests.support.truth import pose_matrix

KEY = EpisodeKey("Config", "train", 0, "house_7", "1_of_2", 3)


def camera(focal=300.0, cx=240.0, cy=240.0, pose=None):
    intrinsics = np.array([[[focal, 0, cx], [0, focal, cy], [0, 0, 1]]])
    return Camera("wrist", Path("v.mp4"), None, intrinsics, np.eye(4)[None] if pose is None else pose[None])


def episode(robot="franka", qpos=None, **actions):
    steps = len(next(iter(actions.values())))
    qpos = qpos or [{"arm": [-1, -2], "base": [], "gripper": [0.1, 0.1]}] * steps
    return Episode(KEY, robot, steps, Scene(), True, {}, qpos, qpos, actions, {"tcp": np.ones((steps, 7))})


def test_an_episode_id_never_changes():
    assert KEY.id == "ebbf7cdcf0e92ded"


@pytest.mark.parametrize(
    "change", [{"config": "C"}, {"split": "val"}, {"part": 1}, {"house": "house_70"}, {"batch": "2_of_2"}, {"traj": 4}]
)
def test_each_field_of_the_key_makes_another_episode(change):
    assert replace(KEY, **change).id != KEY.id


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


@given(st.lists(st.sampled_from([0.0, 1.0, -1.0]) | st.floats(-1, 1), min_size=4, max_size=4))
def test_quaternions_give_back_their_rotation(numbers):
    assume(np.linalg.norm(numbers) > 0.1)
    rotation = pose_matrix(*(np.array(numbers) / np.linalg.norm(numbers)), 0, 0, 0)[:3, :3]
    (found,) = quaternions_xyzw(rotation[None])
    assert found[3] >= 0
    np.testing.assert_allclose(pose_matrix(*found, 0, 0, 0)[:3, :3], rotation, atol=1e-12)


@given(st.integers(3, 40))
def test_state_t_gets_stored_action_t_plus_one(steps):
    rows = [{"arm": [t]} for t in range(steps - 1)] + [{}]
    made = episode(qpos=[{"arm": [t]} for t in range(steps)], joint_pos=rows)
    assert action_vectors(made, "joint_pos").values[:, 0].tolist() == list(range(1, steps - 1))
    assert state_vectors(made, "joints").values[:, 0].tolist() == list(range(steps - 2))


def test_groups_come_in_the_robots_order_and_the_end_flag_is_no_group():
    row = {"done": [0], "left_gripper": [5], "tail": [6], "right_arm": [4], "left_arm": [3], "base": [1, 2]}
    vectors = action_vectors(episode("rby1", commanded_action=[{}, row, {}]), "commanded_action")
    assert vectors.values.tolist() == [[1, 2, 3, 4, 5, 6]]
    assert vectors.names == ("base_0", "base_1", "left_arm_0", "right_arm_0", "left_gripper_0", "tail_0")


def test_a_group_without_a_command_stays_where_it_is():
    rows = [{}, {"gripper": [255]}, {"arm": [3, 4]}, {"gripper": [0]}, {}]
    vectors = action_vectors(episode(joint_pos=rows), "joint_pos")
    assert vectors.values.tolist() == [[-1, -2, 255], [3, 4, 255], [3, 4, 0]]
    assert vectors.filled_rows == 3


def test_relative_actions_borrow_the_gripper_and_stand_still_where_they_lack_a_group():
    relative = [{"arm": [0, 0], "gripper": [0, 0]}, {"arm": [0.5, 0.25]}, {}, {}]
    absolute = [{}, {"arm": [1, 1], "gripper": [0]}, {"arm": [1, 1], "gripper": [255]}, {}]
    vectors = action_vectors(episode(joint_pos_rel=relative, joint_pos=absolute), "joint_pos_rel")
    assert vectors.values.tolist() == [[0.5, 0.25, 0], [0, 0, 255]]
    assert vectors.filled_rows == 1


def test_end_effector_state_is_the_pose_and_the_gripper():
    names = state_vectors(episode(joint_pos=[{}] * 3), "end_effector").names
    assert names == (*(f"tcp_{axis}" for axis in ("x", "y", "z", "qw", "qx", "qy", "qz")), "gripper_0", "gripper_1")


def test_a_gripper_is_not_given_its_first_command_before_its_time():
    commanded = [{}, {"arm": [1, 1]}, {"arm": [2, 2], "gripper": [255]}, {}]
    targets = [{"arm": [0, 0], "gripper": [0]}] * 3 + [{}]
    vectors = action_vectors(episode(commanded_action=commanded, joint_pos=targets), "commanded_action")
    assert vectors.values[:, 2].tolist() == [0, 255]
