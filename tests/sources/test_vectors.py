import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.episode import Scene
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.sources.molmobot.log import Log
from molmo_assets.sources.molmobot.vectors import action_vectors, state_vectors

KEY = EpisodeRef("Config", "train", 0, "house_7", "1_of_2", 3)


def episode(robot="franka", qpos=None, **actions):
    steps = len(next(iter(actions.values())))
    qpos = qpos or [{"arm": [-1, -2], "base": [], "gripper": [0.1, 0.1]}] * steps
    return Log(KEY, robot, steps, Scene(), True, {}, qpos, qpos, actions, {"tcp": np.ones((steps, 7))})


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
