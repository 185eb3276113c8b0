"""Each action key and state of each kind of episode, against the h5 file's own rows."""

import base64
import io
import json
import shutil

import numpy as np
import pytest

from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.commands import convert
from tests.support.editing import edit, edit_scene, get_row, replace, set_row
from tests.support.truth import SHOULDER, STORED, WRIST

FRANKA_PICK, LEFT_PICK, RIGHT_PICK, OPEN, DOOR = 8, 10, 11, 13, 14
BODY = ["base", "torso", "left_arm", "right_arm", "left_gripper", "right_gripper"]


def export(serial, root, out, *flags, status=0):
    """The report, and the episode's action and state by move group."""
    camera = SHOULDER if STORED[serial].batch.config == FRANKA else "head_camera"
    house = STORED[serial].h5(root).parent
    report = convert(house, out, "radym", "--cameras", camera, "--video-check", "structure", *flags, status=status)
    if status:
        return report, None, None
    (group,) = json.loads((out / "export.json").read_text())["groups"]
    with np.load(out / f"action/{STORED[serial].batch.file(root).key(STORED[serial].traj).id}.npz") as arrays:
        return report, *(by_group(arrays[name], group[f"{name}_names"]) for name in ("action", "state"))


def by_group(values, names):
    groups = np.array([name.rpartition("_")[0] for name in names])
    return {group: values[:, groups == group] for group in dict.fromkeys(groups.tolist())}


def logged(serial, root, key, group, otherwise=None):
    rows, others = (STORED[serial].rows(root, f"actions/{name}")[1:-1] for name in (key, otherwise or key))
    return np.array([(other | row)[group] for row, other in zip(rows, others, strict=True)], np.float32)


def assert_the_same_poses_without_a_jump(exported, stored):
    signs = np.sign(np.sum(exported[:, 3:] * stored[:, 3:], axis=1, keepdims=True))
    assert np.array_equal(exported, np.hstack([stored[:, :3], stored[:, 3:] * signs]))
    assert np.abs(np.diff(exported[:, 3:], axis=0)).max() < 0.1


@pytest.mark.parametrize("serial", [FRANKA_PICK, RIGHT_PICK, DOOR])
@pytest.mark.parametrize("key", ["ee_pose", "ee_twist"])
def test_end_effector_actions_are_the_arms_and_the_gripper_commands(sample_houses, tmp_path, serial, key):
    report, action, _ = export(serial, sample_houses, tmp_path, "--action", key)
    assert list(action) == (["arm", "gripper"] if serial == FRANKA_PICK else BODY[2:])
    for group, values in action.items():
        if group.endswith("gripper"):
            assert np.array_equal(values, logged(serial, sample_houses, "joint_pos", group))
        elif key == "ee_pose":
            assert_the_same_poses_without_a_jump(values, logged(serial, sample_houses, key, group))
        else:
            assert np.array_equal(values, logged(serial, sample_houses, key, group))
    assert any("relative to the base" in warning for warning in report["warnings"]) == (serial != FRANKA_PICK)


@pytest.mark.parametrize("key", ["ee_pose", "ee_twist"])
def test_end_effector_actions_from_a_wrong_torso_are_left_out_with_the_reason(sample_houses, tmp_path, key):
    report, _, _ = export(OPEN, sample_houses, tmp_path, "--action", key, status=2)
    assert "its torso has 6 joints but a command of 1" in report["error"]


def test_relative_actions_take_a_one_number_torso_from_joint_pos(sample_houses, tmp_path):
    _, action, _ = export(OPEN, sample_houses, tmp_path, "--action", "joint_pos_rel")
    assert (list(action), sum(values.shape[1] for values in action.values())) == (BODY, 20)
    for group, values in action.items():
        assert np.array_equal(values, logged(OPEN, sample_houses, "joint_pos_rel", group, otherwise="joint_pos"))


def test_a_group_that_the_policy_omits_has_that_steps_target(sample_houses, tmp_path):
    assert not all("left_arm" in row for row in STORED[DOOR].rows(sample_houses, "actions/commanded_action")[1:-1])
    _, action, _ = export(DOOR, sample_houses, tmp_path, "--action", "commanded_action")
    assert list(action) == [*BODY, "head"]
    for group, values in action.items():
        assert np.array_equal(values, logged(DOOR, sample_houses, "commanded_action", group, otherwise="joint_pos"))


@pytest.mark.parametrize(
    ("serial", "hands"),
    [
        (FRANKA_PICK, {"tcp": "tcp_pose"}),
        (LEFT_PICK, {"left_tcp": "tcp_pose"}),
        (RIGHT_PICK, {"left_tcp": "tcp_pose"}),
        (DOOR, {"left_tcp": "left_tcp_pose", "right_tcp": "right_tcp_pose"}),
    ],
)
def test_each_hand_is_named_for_its_side_and_a_missing_working_one_is_a_warning(sample_houses, tmp_path, serial, hands):
    report, _, state = export(serial, sample_houses, tmp_path, "--state", "end_effector")
    assert [name for name in state if "gripper" not in name] == list(hands)
    for name, path in hands.items():
        assert_the_same_poses_without_a_jump(state[name], STORED[serial].array(sample_houses, f"obs/extra/{path}")[:-2])
    assert any("lacks the hand of right_arm" in warning for warning in report["warnings"]) == (serial == RIGHT_PICK)


@pytest.fixture
def root(sample_houses, tmp_path):
    shutil.copytree(STORED[FRANKA_PICK].h5(sample_houses).parent, STORED[FRANKA_PICK].h5(tmp_path / "houses").parent)
    return tmp_path / "houses"


def test_a_downward_camera_that_rocks_keeps_its_sign(root, tmp_path):
    angles = np.pi + np.radians(0.5) * np.sin(np.arange(52))
    poses = np.array([truth.pose_matrix(np.sin(a / 2), 0, 0, np.cos(a / 2), 0, 0, 1) for a in angles])
    edit(STORED[FRANKA_PICK], root, lambda group: replace(group, f"obs/sensor_param/{WRIST}/cam2world_gl", poses))
    convert(root, tmp_path / "out", "cosmos", "--cameras", WRIST)
    lines = np.loadtxt(io.BytesIO(truth.read_cosmos(tmp_path / "out")[0]["camera"]))
    assert np.abs(np.diff(lines[:, 4:8], axis=0)).max() < 0.01
    np.testing.assert_allclose([truth.pose_matrix(*line[4:]) for line in lines], np.linalg.inv(poses), atol=1e-6)


def test_lerobot_normalises_an_arm_that_rests_to_about_one(sample_houses, tmp_path):
    convert(STORED[RIGHT_PICK].h5(sample_houses).parent, tmp_path, "lerobot")
    stats = json.loads((tmp_path / "meta/stats.json").read_text())["observation.state"]
    rows = [row["left_arm"] for row in STORED[RIGHT_PICK].rows(sample_houses, "obs/agent/qpos")[:-2]]
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    assert (high - low)[1:].max() < 0.002
    for name, expected in {"q01": low, "q99": high}.items():
        assert (np.abs(stats[name][9:16] - expected) <= 0.02 * (high - low)).all()


def six_joints(group):
    edit_scene(group, frozen_config=None)
    for path in ("obs/agent/qpos", "actions/joint_pos"):
        for step in range(len(group[path]) - (path != "obs/agent/qpos")):
            set_row(group, path, step, (row := get_row(group, path, step)) | {"arm": row["arm"][:6]})


def another_maker(group):
    config = base64.b64decode(json.loads(group["obs_scene"][()])["frozen_config"])
    edit_scene(group, frozen_config=base64.b64encode(config.replace(b"franka_droid", b"kinova_gen_3")).decode())


@pytest.mark.parametrize("change", [six_joints, another_maker])
def test_another_robot_is_unknown_or_has_the_recipes_name(root, project, executor, change):
    edit(STORED[FRANKA_PICK], root, change)
    source = {"folder": str(root), "splits": ["val"]}
    for more, name in (({}, "unknown"), ({"robot": "UR5"}, "ur5")):
        project.bare(
            executor, source=source | more, cameras=[WRIST], select={"where": f"robot = '{name}'"}, exports=["lerobot"]
        )
        info = json.loads((project.export("lerobot", split="val") / "meta/info.json").read_text())
        assert (info["robot_type"], info["total_episodes"], project.catalog()[0]["robot"]) == (name, 1, name)
