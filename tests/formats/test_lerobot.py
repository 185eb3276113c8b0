import json

import av
import numpy as np
import pytest

from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import truth
from tests.support.commands import convert
from tests.support.disk import decay
from tests.support.editing import edit, edit_scene
from tests.support.lerobot import Reader, packets
from tests.support.long_set import write_long_set
from tests.support.truth import SHOULDER, STORED, WRIST


@pytest.mark.parametrize(("version", "is_copied"), [("3.0", False), ("3.0", True), ("2.1", True)])
def test_every_row_has_its_own_frames_across_several_files(sample_houses, tmp_path, version, is_copied):
    flags = ["--cameras", WRIST, SHOULDER, "--samples-per-file", 3, "--version", version]
    report = convert(sample_houses / FRANKA, tmp_path, "lerobot", *flags, *["--video", "copy"] * is_copied)
    assert any("times as slowly" in warning for warning in report["warnings"]) == is_copied
    reader = Reader(tmp_path / "train")
    serials = reader.trace({WRIST: truth.WRIST_PLACE, SHOULDER: truth.SHOULDER_PLACE})
    assert sorted(serials) == sorted(truth.FRANKA_TRAIN)
    assert [(row["length"], row["success"], row["step_ms"]) for row in reader.episodes] == [
        (STORED[serial].motion.steps - 2, STORED[serial].motion.success, 66) for serial in serials
    ]
    videos = [path for path in sorted((tmp_path / "train/videos").rglob("*.mp4")) if WRIST in str(path)]
    ours = [packet for path in videos for packet in packets(path)]
    assert len(ours) == len(reader.rows)
    for path in videos:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            marks = "".join("IP"[not each.is_keyframe] for each in container.demux(stream) if each.size)
            assert (stream.codec_context.framerate, stream.duration) == (15, 1024 * len(marks))
            assert is_copied or ("PPPP" not in marks and not stream.codec_context.has_b_frames)
    if is_copied:
        stored = {packet for serial in serials for packet in packets(STORED[serial].video(sample_houses, WRIST))}
        assert sum(packet not in stored for packet in ours) <= 3 * len(serials)
    assert (reader.info["fps"], reader.info["robot_type"], len(reader.tasks)) == (15, "franka", 3)
    assert reader.info["features"]["action"]["names"][-2:] == ["arm_6", "gripper_0"]
    assert "Allen Institute for AI" in (tmp_path / "train/README.md").read_text()

    actions = np.array([row["action"] for row in reader.rows])
    np.testing.assert_allclose(reader.stats["action"]["std"], actions.std(axis=0), rtol=1e-6)
    for name, share in {"q01": 0.01, "q50": 0.5, "q99": 0.99}.items():
        np.testing.assert_allclose(
            reader.stats["action"][name], np.quantile(actions, share, axis=0), rtol=2e-3, atol=1e-5
        )
    firsts = np.array([reader.picture(row, WRIST) for row in reader.rows if not (is_copied and row["frame_index"])])
    np.testing.assert_allclose(
        reader.stats[f"observation.images.{WRIST}"]["mean"], firsts.mean((0, 1, 2))[:, None, None] / 255, atol=0.01
    )
    if version == "3.0":
        last = reader.episodes[-1]
        np.testing.assert_allclose(
            last["stats/action/mean"], actions[last["dataset_from_index"] :].mean(axis=0), rtol=1e-9
        )


def test_66_ms_episodes_are_exact_at_the_far_end_of_a_file_of_210(executor, tmp_path):
    write_long_set(tmp_path / "long", executor)
    flags = ["--cameras", WRIST, "--samples-per-file", 500, "--video-check", "structure", "--video", "copy"]
    convert(tmp_path / "long", tmp_path / "out", "lerobot", *flags)
    assert len(list((tmp_path / "out").rglob("*.mp4"))) == 1
    assert Reader(tmp_path / "out").trace({WRIST: truth.WRIST_PLACE}) == [100, 101, 102, 103, 104] * 42


def test_resize_stride_and_depth(house, tmp_path):
    convert(
        house, tmp_path, "lerobot", "--cameras", WRIST, SHOULDER, "--depth", "--resize", "96x192", "--frame-stride", 3
    )
    reader = Reader(tmp_path)
    assert (reader.trace({WRIST: truth.WRIST_PLACE}, stride=3), reader.info["fps"], len(reader.rows)) == ([5], 5, 19)
    info = reader.info["features"][f"observation.images.{WRIST}_depth"]["info"]
    assert (info["is_depth_map"], info["video.use_log"], info["video.depth_min"], info["depth_unit"]) == (
        True,
        False,
        0,
        "m",
    )
    stored = truth.decode(STORED[5].video(house, f"{WRIST}_depth"))
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in ((96, 106), (192, 188)))
    for row in reader.rows:
        depth = reader.picture(row, f"{WRIST}_depth") / 4095 * info["video.depth_max"]
        np.testing.assert_allclose(depth, truth.metres(stored[row["frame_index"] * 3])[rows][:, columns], atol=7e-5)


def test_frame_rates_are_refused_together_and_separated_by_group_by(sample_houses, tmp_path):
    error = convert(sample_houses / RBY1, tmp_path, "lerobot", status=2)["error"]
    assert all(words in error for words in ("would mix frame rates: 10 fps", "15.152 fps", "group_by: [fps]"))
    convert(sample_houses / RBY1, tmp_path, "lerobot", "--group-by", "fps", "--action", "commanded_action")
    for folder, fps, serial in (("10fps", 10, 10), ("15_152fps", 15, 11)):
        reader = Reader(tmp_path / folder)
        state, action = (reader.info["features"][name]["names"] for name in ("observation.state", "action"))
        assert (reader.info["fps"], len(state), len(action)) == (fps, 29, 27)
        for row in reader.rows:
            assert truth.read_mark(reader.picture(row, "head_camera")) == (serial, 0, row["frame_index"])
            assert truth.read_joint_mark(row["observation.state"][state.index("left_arm_0")]) == (
                serial,
                row["frame_index"],
            )
            assert truth.read_joint_mark(row["action"][action.index("left_arm_0")]) == (serial, row["frame_index"] + 1)


def test_camera_sets_are_refused_together(houses, tmp_path):
    edit(STORED[2], houses, lambda group: group.pop(f"obs/sensor_param/{SHOULDER}"))
    error = convert(houses / FRANKA / "part0/train", tmp_path / "out", "lerobot", status=2)["error"]
    assert "would mix camera sets" in error
    assert "group_by: [cameras]" in error


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_an_added_shard_renumbers_nothing_and_a_removed_one_raises_the_generation(hub, project, version):
    def run(parts):
        report = project.run(
            source={"parts": parts}, cameras=[WRIST], exports=[{"format": "lerobot", "version": version}]
        )
        serials = Reader(project.export("lerobot")).trace({WRIST: truth.WRIST_PLACE})
        return serials, project.document("lerobot")["generation"], report["work"].get("lerobot_shards", 0)

    def stamps():
        files = (
            path
            for top in ("data", "videos")
            for path in (project.export("lerobot") / top).rglob("*")
            if path.is_file()
        )
        return {path: path.stat().st_mtime_ns for path in files}

    assert run([1]) == ([6], 0, 1)
    before = stamps()
    # The new shard sorts first, yet its episodes come last.
    assert run([0, 1]) == ([6, 1, 2, 3, 4, 5], 0, 1)
    assert stamps().items() > before.items()
    assert run([0]) == ([1, 2, 3, 4, 5], 1, 0)


def test_episodes_without_an_instruction_or_a_success_flag_still_load(houses, tmp_path):
    edit(STORED[8], houses, lambda group: (group.pop("success"), edit_scene(group, task_description=None, text=None)))
    convert(houses / FRANKA / "part0/val", tmp_path / "out", "lerobot", "--cameras", WRIST)
    reader = Reader(tmp_path / "out")
    assert (reader.tasks, reader.episodes[0]["success"]) == ([""], None)


def test_a_damaged_video_that_is_deleted_comes_back_whole(hub, project):
    keys = {"source": {"parts": [1]}, "cameras": [WRIST], "exports": [{"format": "lerobot", "frame_stride": 6}]}
    assert "2.525 fps is declared as 3, so timestamps are 19% off" in project.run(**keys)["warnings"][-1]
    (video,) = project.export("lerobot").glob("videos/*/*/*")
    content = video.read_bytes()
    decay(video)
    video.unlink()
    project.run(**keys)
    assert video.read_bytes() == content


def test_features_add_cameras_hands_and_phases_in_exported_pixels(house, tmp_path):
    flags = "--cameras", WRIST, SHOULDER, "--resize", "96x192", "--frame-stride", 2
    convert(house, tmp_path, "lerobot", *flags, "--features", "intrinsics", "poses", "end_effector", "phase")
    reader, stored = Reader(tmp_path), STORED[5]
    for name in (WRIST, SHOULDER):
        poses = [row[f"camera_pose.{name}"] for row in reader.rows]
        world_from_camera = np.array([truth.pose_matrix(*pose[4:], pose[3], *pose[:3]) for pose in poses])
        frames = [reader.picture(row, name) for row in reader.rows]
        intrinsics = [row[f"camera_intrinsics.{name}"] for row in reader.rows]
        assert max(truth.landmark_errors(frames, np.linalg.inv(world_from_camera), intrinsics)) < 1
    for key, path in {"end_effector.tcp": "tcp_pose", "base_pose": "robot_base_pose"}.items():
        ours, wanted = np.array([row[key] for row in reader.rows]), stored.array(house, f"obs/extra/{path}")[:-2:2]
        np.testing.assert_array_equal(ours[:, :3], wanted[:, :3])
        np.testing.assert_allclose(np.abs((ours * wanted)[:, 3:].sum(axis=1)), 1, atol=1e-6)
    numbers = json.loads(stored.array(house, "obs_scene"))["policy_phases"]
    phases = [numbers[row["policy_phase"]] for row in reader.rows]
    assert (phases, len(set(phases)) > 3) == (stored.array(house, "obs/extra/policy_phase")[:-2:2].tolist(), True)
    assert reader.stats.keys() == reader.info["features"].keys() - {
        "policy_phase",
        "index",
        "episode_index",
        "task_index",
    }


def test_an_aligned_state_starts_with_what_the_action_commands(sample_houses, tmp_path):
    convert(
        sample_houses / "RBY1OpenDataGenConfig", tmp_path, "lerobot", "--state", "aligned", "--cameras", "head_camera"
    )
    reader = Reader(tmp_path)
    state, action = (reader.info["features"][name]["names"] for name in ("observation.state", "action"))
    assert state[: len(action)] == [name.replace("torso_0", "torso_1") for name in action]
    assert (len(action), len(set(state)), len(state)) == (20, 29, 29)
    assert len(reader.trace({"head_camera": 0}, joint=action.index("left_arm_0"))) == 1
    flags = "--state", "aligned", "--action", "ee_pose"
    assert "is of joints" in convert(sample_houses / FRANKA, tmp_path / "other", "lerobot", *flags, status=2)["error"]
