"""Reads the export as LeRobot does, with pyarrow and PyAV alone. `make conformance` uses LeRobot itself."""

import json
from functools import cache

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import truth
from tests.support.commands import convert
from tests.support.disk import decay
from tests.support.editing import edit, edit_scene
from tests.support.long_set import write_long_set
from tests.support.truth import SHOULDER, STORED, WRIST


class Reader:
    def __init__(self, root):
        self.root, self.info = root, json.loads((root / "meta/info.json").read_text())
        self.stats = json.loads((root / "meta/stats.json").read_text())
        self.rows = [row for path in sorted(root.glob("data/*/*.parquet")) for row in pq.read_table(path).to_pylist()]
        if self.info["codebase_version"] == "v3.0":
            files = sorted(root.glob("meta/episodes/*/*.parquet"))
            self.episodes = [row for path in files for row in pq.read_table(path).to_pylist()]
            self.tasks = list(pq.read_table(root / "meta/tasks.parquet").to_pandas().index)
        else:
            self.episodes = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
            self.tasks = [json.loads(line)["task"] for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
        self.video = cache(self.decode)
        assert [row["index"] for row in self.rows] == list(range(self.info["total_frames"]))
        assert [row["episode_index"] for row in self.episodes] == list(range(self.info["total_episodes"]))

    def decode(self, path):
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            frames = list(container.decode(stream))
            kind = "rgb24" if stream.pix_fmt == "yuv420p" else None
            return np.array([frame.time for frame in frames]), [frame.to_ndarray(format=kind) for frame in frames]

    def picture(self, row, name):
        key, index = f"observation.images.{name}", row["episode_index"]
        place = {
            field: self.episodes[index].get(f"videos/{key}/{field}", 0)
            for field in ("chunk_index", "file_index", "from_timestamp")
        }
        times, frames = self.video(
            self.root
            / self.info["video_path"].format(video_key=key, episode_index=index, episode_chunk=index // 1000, **place)
        )
        distances = np.abs(times - (place["from_timestamp"] + row["timestamp"]))
        assert distances.min() < 1e-4
        return frames[distances.argmin()]

    def trace(self, cameras, joint=0, stride=1):
        """Checks every row against its frames, and returns each episode's serial number."""
        serials = []
        for row in self.rows:
            serial, step = truth.read_joint_mark(row["observation.state"][joint])
            assert step == row["frame_index"] * stride
            assert truth.read_joint_mark(row["action"][joint]) == (serial, step + 1)
            for name, place in cameras.items():
                assert truth.read_mark(self.picture(row, name)) == (serial, place, step)
            serials += [serial] * (step == 0)
            assert row["episode_index"] == len(serials) - 1
            assert [self.tasks[row["task_index"]]] == self.episodes[row["episode_index"]]["tasks"]
        return serials


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_every_row_has_its_own_frames_across_several_files(sample_houses, tmp_path, version):
    flags = ["--cameras", WRIST, SHOULDER, "--samples-per-file", 3, "--version", version]
    convert(sample_houses / FRANKA, tmp_path, "lerobot", *flags)
    reader = Reader(tmp_path / "train")
    serials = reader.trace({WRIST: truth.WRIST_PLACE, SHOULDER: truth.SHOULDER_PLACE})
    assert sorted(serials) == sorted(truth.FRANKA_TRAIN)
    assert [(row["length"], row["success"], row["step_ms"]) for row in reader.episodes] == [
        (STORED[serial].motion.steps - 2, STORED[serial].motion.success, 66) for serial in serials
    ]
    copied = [
        packet
        for path in sorted((tmp_path / "train/videos").rglob("*.mp4"))
        if WRIST in str(path)
        for packet in packets(path)
    ]
    assert copied == [packet for serial in serials for packet in packets(STORED[serial].video(sample_houses, WRIST))]
    assert (reader.info["fps"], reader.info["robot_type"], len(reader.tasks)) == (15, "franka", 3)
    assert reader.info["features"]["action"]["names"][-2:] == ["arm_6", "gripper_0"]
    assert "Allen Institute for AI" in (tmp_path / "train/README.md").read_text()

    actions = np.array([row["action"] for row in reader.rows])
    np.testing.assert_allclose(reader.stats["action"]["std"], actions.std(axis=0), rtol=1e-6)
    for name, share in {"q01": 0.01, "q50": 0.5, "q99": 0.99}.items():
        np.testing.assert_allclose(
            reader.stats["action"][name], np.quantile(actions, share, axis=0), rtol=2e-3, atol=1e-5
        )
    firsts = np.array([reader.picture(row, WRIST) for row in reader.rows if not row["frame_index"]])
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
    flags = ["--cameras", WRIST, "--samples-per-file", 500, "--video-check", "structure"]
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


def test_the_groot_preset_is_the_droid_embodiment(house, tmp_path):
    convert(house, tmp_path, "lerobot", "--preset", "groot")
    reader, modality = Reader(tmp_path), json.loads((tmp_path / "meta/modality.json").read_text())
    assert reader.trace({"wrist_left": 4, "exterior_1_left": 2, "exterior_2_left": 3}, joint=10) == [5]
    assert (reader.info["codebase_version"], reader.picture(reader.rows[0], "wrist_left").shape) == (
        "v2.1",
        (180, 320, 3),
    )
    slices = {
        "eef_9d": {"start": 0, "end": 9},
        "gripper_position": {"start": 9, "end": 10},
        "joint_position": {"start": 10, "end": 17},
    }
    assert modality["state"] == modality["action"] == slices
    assert modality["video"]["wrist_left"] == {"original_key": "observation.images.wrist_left"}
    hand, turns = STORED[5].motion.hand, np.radians(np.linspace(-60, -120, 58))
    for name, ahead in (("observation.state", 0), ("action", 1)):
        cos, sin = np.cos(turns[30 + ahead]), np.sin(turns[30 + ahead])
        np.testing.assert_allclose(
            reader.rows[30][name][:10], [*hand[30 + ahead], cos, sin, 0, sin, -cos, 0, 1], atol=1e-6
        )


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
