"""Each trainer's names, order, scales and axes."""

import json
import subprocess

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.geometry import euler_xyz
from molmo_assets.demo.sample import FRANKA, RBY1
from molmo_assets.formats.droid import flange_poses
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.lerobot import Reader
from tests.support.truth import SHOULDER, STORED, WRIST
from tests.support.village import QUICK

ZED_1, ZED_2 = "randomized_zed2_analogue_1", "randomized_zed2_analogue_2"


def turned(roll, pitch, yaw):
    halves = np.array([roll, pitch, yaw]) / 2
    x, y, z = (
        truth.pose_matrix(*np.eye(3)[axis] * np.sin(half), np.cos(half), 0, 0, 0) for axis, half in enumerate(halves)
    )
    return (z @ y @ x)[:3, :3]


def arguments_of(command):
    """As a shell passes them to the program."""
    setting, _, rest = command.partition("; ")
    printed = subprocess.run(
        ["bash", "-c", f"{setting}; printf '%s\\n' {rest}"], capture_output=True, text=True, check=True
    )
    return printed.stdout.splitlines()


def droid_rows(root):
    states = np.array([row["arm"] + row["gripper"][:1] for row in STORED[5].rows(root, "obs/agent/qpos")[:-2]])
    return states / [*[1] * 7, 0.824033], STORED[5].actions(root) / [*[1] * 7, 255]


def test_the_flange_is_where_frankas_data_sheet_and_its_ready_pose_have_it():
    upright, ready, turned_base = flange_poses(
        np.pi * np.array([[0] * 7, [0, -1 / 4, 0, -3 / 4, 0, 1 / 2, 1 / 4], [1 / 2, *[0] * 6]])
    )
    np.testing.assert_allclose(upright[:3], [[1, 0, 0, 0.088], [0, -1, 0, 0], [0, 0, -1, 0.926]], atol=1e-12)
    np.testing.assert_allclose(ready[:3], np.c_[turned(np.pi, 0, -np.pi / 4), [0.3069, 0, 0.5903]], atol=1e-4)
    np.testing.assert_allclose(turned_base[:3, 3], [0, 0.088, 0.926], atol=1e-12)


@given(st.tuples(*[st.floats(-4, 4) | st.sampled_from([0, np.pi / 2, -np.pi / 2, np.pi])] * 3))
def test_euler_angles_give_the_rotation_back(angles):
    np.testing.assert_allclose(turned(*euler_xyz(turned(*angles)[None])[0]), turned(*angles), atol=1e-9)


def test_groot_gets_droids_views_and_axes_whatever_the_order_of_the_cameras(house, tmp_path):
    convert(house, tmp_path, "lerobot", "--preset", "groot", "--cameras", SHOULDER, WRIST, ZED_2)
    reader, modality = Reader(tmp_path), json.loads((tmp_path / "meta/modality.json").read_text())
    places = {"wrist_image_left": 4, "exterior_image_1_left": 3, "exterior_image_2_left": truth.SHOULDER_PLACE}
    assert reader.trace({view["original_key"]: places[role] for role, view in modality["video"].items()}, joint=10) == [
        5
    ]
    assert (reader.info["codebase_version"], reader.picture(reader.rows[0], "wrist_left").shape) == (
        "v2.1",
        (180, 320, 3),
    )
    slices = {"eef_9d": (0, 9), "gripper_position": (9, 10), "joint_position": (10, 17)}
    assert modality["state"] == modality["action"] == {name: {"start": a, "end": b} for name, (a, b) in slices.items()}
    for name, stored in zip(("observation.state", "action"), droid_rows(house), strict=True):
        flange = flange_poses(stored[:, :7])
        hand = np.stack([-flange[:, :2, 1], flange[:, :2, 2], -flange[:, :2, 0]], axis=2).reshape(-1, 6)
        wanted = np.hstack([flange[:, :3, 3], hand, stored[:, 7:], stored[:, :7]])
        np.testing.assert_allclose([row[name] for row in reader.rows], wanted, atol=1e-6)


def test_groots_own_stats_go_when_the_episodes_change(project, executor, hub):
    keys = {"exports": [{"format": "lerobot", "preset": "groot", "resize": "32x48"}], "cameras": [WRIST, SHOULDER]}
    project.bare(executor, source={"parts": [1]}, **keys)
    (own := project.export("lerobot") / "meta/relative_stats.json").write_text("{}")
    (project.export("lerobot") / "export.json").unlink()
    project.bare(executor, source={"parts": [1]}, **keys)
    assert own.exists()
    project.bare(executor, **keys)
    assert not own.exists()


@pytest.mark.parametrize(("flags", "exteriors"), [((), (2, 3)), (("--cameras", WRIST, SHOULDER), (0, 0))])
def test_openpi_gets_droids_features_and_the_stats_of_relative_chunks(house, tmp_path, flags, exteriors):
    report = convert(house, out := tmp_path / "my data", "lerobot", "--preset", "openpi", "--horizon", 4, *flags)
    reader, (states, actions) = Reader(out), droid_rows(house)
    shapes = {name: feature["shape"] for name, feature in reader.info["features"].items() if feature["names"]}
    views = dict(
        zip(("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left"), (4, *exteriors), strict=True)
    )
    assert shapes == {"joint_position": [7], "gripper_position": [1], "actions": [8]} | {
        name: [180, 320, 3] for name in views
    }
    for step, row in enumerate(reader.rows):
        assert {name: truth.read_mark(reader.picture(row, name)) for name in views} == {
            name: (5, place, step) for name, place in views.items()
        }
        np.testing.assert_allclose([*row["joint_position"], row["gripper_position"]], states[step], atol=1e-6)
        np.testing.assert_allclose(row["actions"], actions[step], atol=1e-6)
    chunks = np.array(
        [
            actions[min(step + ahead, len(actions) - 1)] - [*state[:7], 0]
            for step, state in enumerate(states)
            for ahead in range(4)
        ]
    )
    stats = json.loads((out / "openpi/norm_stats.json").read_text())["norm_stats"]
    for name, values in {"state": states, "actions": chunks}.items():
        np.testing.assert_allclose(
            [stats[name]["mean"], stats[name]["std"]], [values.mean(0), values.std(0)], atol=1e-6
        )
        assert (np.abs(stats[name]["q99"] - np.quantile(values, 0.99, axis=0)) <= 0.02 * np.ptp(values, axis=0)).all()
    assert "action_horizon=4" in (out / "openpi/config.py").read_text()
    assert arguments_of(*report["train_with"])[-4:] == [
        "--data.repo-id",
        str(out),
        "--data.assets.assets-dir",
        str(out),
    ]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (FRANKA, ["lerobot", "--preset", "openpi", "--cameras", WRIST], "needs an exterior camera"),
        (FRANKA, ["lerobot", "--preset", "openpi", "--cameras", ZED_1, ZED_2], "'wrist' in its name"),
        (FRANKA, ["lerobot", "--preset", "openpi", "--action", "ee_pose"], "sets the action"),
        (FRANKA, ["lerobot", "--preset", "openpi", "--version", "3.0"], "openpi reads version 2.1"),
        (FRANKA, ["lerobot", "--horizon", 3], "for the norm stats"),
        (RBY1, ["lerobot", "--preset", "openpi"], "is for Franka"),
        (RBY1, ["cosmos", "--layout", "action"], "one hand"),
    ],
)
def test_what_a_trainer_could_not_use_is_refused(sample_houses, tmp_path, config, flags, words):
    assert words in convert(sample_houses / config, tmp_path, *flags, status=2)["error"]


def test_cosmos_action_has_the_hand_of_each_frame_and_an_exterior_view_first(house, tmp_path):
    report = convert(house, out := tmp_path / "my data", "cosmos", "--layout", "action", "--cameras", WRIST, SHOULDER)
    (annotation,) = (json.loads(path.read_text()) for path in (out / "annotation").iterdir())
    for video, place in zip(annotation["videos"], (truth.SHOULDER_PLACE, truth.WRIST_PLACE), strict=True):
        assert [truth.read_mark(each) for each in truth.decode(out / video["video_path"])] == [
            (5, place, t) for t in range(58)
        ]
    with h5py.File(STORED[5].h5(house)) as file:
        poses = file["traj_1/obs/extra/tcp_pose"][:-2]
    for state, pose in zip(annotation["state"], poses, strict=True):
        wanted = truth.pose_matrix(*pose[4:], pose[3], *pose[:3])[:3]
        np.testing.assert_allclose(np.c_[turned(*state[3:]), state[:3]], wanted, atol=1e-6)
    np.testing.assert_allclose(annotation["continuous_gripper_state"], droid_rows(house)[0][:, 7], atol=1e-6)
    wanted = f"dataloader_train.sampler.dataset.train_annotation_path='{out}/annotation'"
    assert wanted in arguments_of(*report["train_with"])
    assert report["train_with"][0].partition("; ")[2] in (out / "README.md").read_text()


def test_a_recipe_names_pairs_of_config_and_part_and_run_says_what_the_trainer_takes(hub, project):
    source = {"configs": None, "parts": {FRANKA: 1, RBY1: [0]}}
    recipe = project.recipe(source=source, exports=[], validate={"video": "structure"})
    lines = [
        line.removeprefix("  train ")
        for line in cli("run", recipe, "--home", project.home).out.splitlines()
        if "torchrun" in line
    ]
    parts = [project.home / "raw" / FRANKA / "part1", project.home / "raw" / RBY1 / "part0"]
    assert [line.split()[-3:] for line in lines] == [["--no_val", "--data_paths", str(part)] for part in parts]
    assert sorted(project.home.glob("raw/*/part*/train/valid_trajectory_index.json")) == [
        part / "train/valid_trajectory_index.json" for part in parts
    ]
    assert (
        f"no part 2 in {RBY1}"
        in project.run(source=source | {"parts": {FRANKA: 1, RBY1: 2}}, exports=[], status=2)["error"]
    )
    assert "not among `configs`" in project.run(source={"parts": {RBY1: 0}}, status=2)["error"]


def test_a_users_own_readme_stays(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **QUICK)
    readme = project.export() / "README.md"
    assert "embedding_type=None" in readme.read_text()
    readme.write_text("Mine.")
    project.bare(executor, **QUICK)
    assert (readme.read_text(), project.status()["state"]) == ("Mine.", "up to date")


def test_groot_with_one_kind_of_camera_names_it_rightly_and_warns(house, tmp_path):
    *_, warning = convert(house, tmp_path, "lerobot", "--preset", "groot", "--cameras", SHOULDER)["warnings"]
    videos = json.loads((tmp_path / "meta/modality.json").read_text())["video"]
    assert (list(videos), "'wrist' in its name" in warning) == (["exterior_image_1_left"], True)


@pytest.mark.parametrize(("flags", "is_copied"), [([], True), (["--frame-stride", 2], False)])
def test_only_video_that_is_really_copied_is_called_slow(house, tmp_path, flags, is_copied):
    report = convert(house, tmp_path, "lerobot", "--video", "copy", "--depth", "--cameras", WRIST, *flags)
    assert any("video is copied" in warning for warning in report["warnings"]) == is_copied
