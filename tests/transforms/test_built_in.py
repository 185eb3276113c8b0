"""The built-in transforms and columns, on episodes whose right answers are known."""

from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets import Camera, Episode, Scene, Vectors
from molmo_assets.core.episode import Referral
from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.transforms.deltas import delta_actions
from molmo_assets.transforms.frozen import drop_frozen, frozen_camera
from molmo_assets.transforms.grippers import scale_gripper
from molmo_assets.transforms.phrases import paraphrase
from molmo_assets.transforms.quality import gripper_chatter, jerk, retries
from molmo_assets.transforms.rotations import rotations_6d
from molmo_assets.transforms.trimming import trim_idle
from molmo_assets.video.encode import Codec, write_video
from tests.support.truth import pose_matrix

POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")


def vectors(**columns):
    return Vectors(np.column_stack(list(columns.values())).astype(float), tuple(columns))


def episode_of(state, action, robot="franka", traj=0, keys=("joints", "joint_pos")):
    """At 10 steps a second."""
    return Episode(
        ref=EpisodeRef("config", "train", 0, "house_1", "1_of_1", traj),
        frames=range(len(state.values)),
        cameras={},
        states={keys[0]: state},
        actions={keys[1]: action},
        robot=robot,
        scene=Scene(step_ms=100),
    )


def following(targets, commands=None, robot="franka", gripper="gripper_0"):
    """An arm that reaches each target within a step, and fingers that are held where they are."""
    commands = np.zeros(len(targets)) if commands is None else commands
    state = vectors(arm_0=[0, *targets[:-1]], **{gripper: np.zeros(len(targets))})
    return episode_of(state, vectors(arm_0=targets, **{gripper: commands}), robot)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 9), st.integers(0, 2**32))
def test_trim_idle_cuts_both_ends_and_keeps_a_pause_between(before, pause, after, seed):
    targets = np.array([0] * before + [0.1, 0.2] + [0.2] * pause + [0.3] + [0.3] * after)
    trimmed = trim_idle(following(targets + np.random.default_rng(seed).uniform(-0.002, 0.002, len(targets))))
    # From the first command to move, to the first frame that shows the arm at rest.
    assert list(trimmed.frames) == list(range(before, before + pause + 4))


def test_trim_idle_keeps_a_grasps_wait_slow_motion_and_no_still_episode():
    targets, commands = [0, 0.1] + [0.2] * 28, [0] * 8 + [255] * 22
    assert list(trim_idle(following(targets, commands)).frames) == list(range(1, 8 + 10 + 1))
    assert list(trim_idle(following(targets, commands), wait_s=0.2).frames) == list(range(1, 8 + 2 + 1))
    assert len(trim_idle(following(np.arange(100) * 0.0009))) >= 88
    assert trim_idle(following(np.zeros(9))) is None


def test_rby1s_two_ways_to_say_open_are_no_motion_and_no_chatter():
    commands = [-0.05, -100, -0.05, -100, -100, 100, 0, 100, 0, 0]
    episode = following(np.zeros(10), commands, "rby1", "left_gripper_0")
    assert scale_gripper(episode).actions["joint_pos"].values[:, 1].tolist() == [0] * 5 + [1] * 5
    assert (trim_idle(episode).frames[0], gripper_chatter(episode)) == (5, 0)


def test_scale_gripper_renames_what_it_scales_and_does_it_once():
    state = vectors(arm_0=[2, 3], gripper_0=[0, 0.412], gripper_1=[-0.001, 0.83])
    scaled = scale_gripper(scale_gripper(episode_of(state, vectors(arm_0=[3, 4], gripper_0=[0, 255]))))
    assert scaled.states["joints"].names == ("arm_0", "gripper_closure_0", "gripper_closure_1")
    np.testing.assert_allclose(scaled.states["joints"].values, [[2, 0, 0], [3, 0.5, 1]], atol=1e-4)
    assert scaled.actions["joint_pos"].values.tolist() == [[3, 0], [4, 1]]


def test_a_gripper_of_unknown_range_is_not_guessed_at():
    episode = following(np.zeros(3), [100, 75, 0], "franka", "gripper.pos")
    with pytest.raises(BadEpisode, match=r"action: \[OPEN, CLOSED\]"):
        scale_gripper(episode).actions["joint_pos"]
    with pytest.raises(UsageError, match=r"action: \[OPEN, CLOSED\]"):
        gripper_chatter(episode)
    action = scale_gripper(episode, action=[100, 0]).actions["joint_pos"]
    assert (action.names[1], action.values[:, 1].tolist()) == ("gripper.pos_closure", [0, 0.25, 1])


def test_deltas_leave_a_gripper_and_a_height_as_they_are():
    state = vectors(torso_0=[1, 1], torso_1=[2, 2], arm_0=[5, 6], gripper_0=[0.1, 0.1])
    episode = episode_of(state, vectors(torso_0=[0.3, 0.4], arm_0=[6, 8], gripper_0=[0, 255]))
    action = delta_actions(delta_actions(episode)).actions["joint_pos"]
    assert action.names == ("torso_0", "arm_delta_0", "gripper_0")
    assert action.values.tolist() == [[0.3, 1, 0], [0.4, 2, 255]]


def test_deltas_and_dropped_steps_are_refused_in_either_order():
    episode = following([1, 2, 3, 4])
    assert delta_actions(episode.select([1, 2])).actions["joint_pos"].values[:, 0].tolist() == [1, 1]
    for each in (delta_actions(episode).select([0, 2]), delta_actions(episode.select([0, 2]))):
        with pytest.raises(BadEpisode, match="dropped from its middle"):
            each.actions["joint_pos"]


@given(st.integers(0, 2**32))
def test_a_delta_takes_the_hand_to_its_target_in_either_form_of_rotation(seed):
    hands, targets = np.random.default_rng(seed).normal(size=(2, 3, 7))
    for poses in (hands, targets):
        poses[:, 3:] /= np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    state, action = (Vectors(v, tuple(f"{g}_{axis}" for axis in POSE)) for g, v in (("tcp", hands), ("arm", targets)))
    episode = episode_of(state, action, keys=("end_effector", "ee_pose"))

    def turns(poses):
        return np.array([pose_matrix(*pose[4:], pose[3], 0, 0, 0)[:3, :3] for pose in poses])

    deltas = delta_actions(episode).actions["ee_pose"].values
    np.testing.assert_allclose(hands[:, :3] + deltas[:, :3], targets[:, :3], atol=1e-9)
    np.testing.assert_allclose(turns(deltas) @ turns(hands), turns(targets), atol=1e-9)
    for each in (rotations_6d(delta_actions(episode)), delta_actions(rotations_6d(episode))):
        assert each.actions["ee_pose"].names[2:5] == ("arm_delta_z", "arm_delta_r00", "arm_delta_r01")
        np.testing.assert_allclose(each.actions["ee_pose"].values[:, 3:], turns(deltas)[:, :2].reshape(3, 6), atol=1e-9)
        np.testing.assert_allclose(each.states["end_effector"].values[:, 3:9], turns(hands)[:, :2].reshape(3, 6))


def test_a_paraphrase_depends_on_the_episode_and_the_seed():
    scene = Scene(
        instruction="Open the box", referrals=(Referral("object", "box", 0.5), Referral("object", "bin", 0.5))
    )
    episodes = [replace(episode_of(*[vectors(arm_0=[0])] * 2, traj=traj), scene=scene) for traj in range(60)]
    first, again, other = ([paraphrase(each, seed).scene.instruction for each in episodes] for seed in (0, 0, 1))
    assert (first == again != other, len(set(first))) == (True, 6)


def test_jerk_is_in_seconds_and_leaves_the_gripper_out():
    seconds = np.arange(20) / 10
    state = vectors(arm_0=0.5 * seconds**3, arm_1=7 * seconds**2 + seconds**3 * 2 / 3, gripper_0=np.arange(20) % 2)
    assert jerk(episode_of(state, state)) == pytest.approx(5)
    assert jerk(episode_of(state, state).select(range(3))) is None


def test_chatter_counts_commands_that_are_soon_taken_back():
    grasp, flutter, waver = [0] * 5 + [255] * 5 + [0] * 5, [255, 0, 0, 255, 255], [120, 135, 120, 135, 255]
    assert gripper_chatter(following(np.zeros(15), grasp)) == 0
    assert gripper_chatter(following(np.zeros(25), grasp + flutter + waver)) == 2


def test_retries_are_the_policys_own_count_or_its_recoveries():
    episode = following([1, 2])
    door = replace(episode, scene=Scene(task_type="door_open"), phases=["a", "recovery", "recovery", "a", "recovery"])
    assert (retries(replace(episode, retries=3)), retries(door), retries(episode)) == (3, 2, None)


def test_a_camera_is_frozen_only_while_the_robot_moves(tmp_path):
    targets = np.append(np.arange(1, 26), [25] * 25) / 10
    texture = np.random.default_rng(0).integers(0, 256, (9, 80, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    places = (following(targets).states["joints"].values[:, 0] * 40).round().astype(int)
    cameras = {}
    for name, shown in {"sound": places, "stuck": [*places[:5], *[places[5]] * 13, *places[18:]]}.items():
        frames = (av.VideoFrame.from_ndarray(texture[:, x : x + 128].copy(), "rgb24") for x in shown)
        write_video(tmp_path / f"{name}.mp4", frames, (128, 72), 10, Codec("libx264", "yuv420p", {"crf": "25"}))
        cameras[name] = Camera(name, tmp_path / f"{name}.mp4")
    episode = replace(following(targets), cameras=cameras)
    assert (frozen_camera(episode, ["sound"]), frozen_camera(episode)) == (0, 1.2)
    assert (drop_frozen(episode), drop_frozen(episode, over_s=1.5)) == (None, episode)
    idle = Camera("wrist", tmp_path / "stuck.mp4", world_from_camera=np.tile(np.eye(4), (50, 1, 1)))
    assert frozen_camera(replace(episode, cameras={"wrist": idle})) == 0
    with pytest.raises(BadEpisode, match="Did you mean 'stuck'"):
        frozen_camera(episode, ["stuk"])
