"""From the hub to Cosmos shards, through the command line and Dagster."""

import io
import json
import re

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import truth
from tests.support.commands import Project, cli
from tests.support.hubs import REPO, FaultyHub
from tests.support.truth import STORED


@pytest.fixture(scope="module")
def done(tmp_path_factory, sample_repo):
    project = Project(tmp_path_factory.mktemp("whole"))
    project.stores_runs = True  # So that the search for the token covers Dagster's records.
    with FaultyHub(REPO, sample_repo) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.endpoint)
        patch.setenv("HF_TOKEN", "hf_very_secret")
        hub.page_size = 3
        project.report = project.run(
            source={"configs": [FRANKA, RBY1], "splits": ["train", "val"]},
            exports=[{"format": "cosmos", "group_by": ["robot"], "samples_per_file": 7}],
        )
    project.hub = hub
    return project


@pytest.fixture(scope="module")
def samples(done):
    found = truth.read_cosmos(done.export())
    for sample in found:
        sample["frames"] = truth.decode(sample["video"])
        sample["metas"] = json.loads(sample["metas"])
        sample["serial"], place, _ = truth.read_mark(sample["frames"][0])
        sample["name"] = STORED[sample["serial"]].motion.rig.cameras[place]
    return found


def test_the_export_holds_exactly_the_valid_episodes_once_for_each_camera(done, samples):
    valid = truth.FRANKA_TRAIN | truth.RBY1_TRAIN
    expected = [(serial, name) for serial in sorted(valid) for name in STORED[serial].motion.rig.cameras]
    assert sorted((sample["serial"], sample["name"]) for sample in samples) == expected
    assert len({sample["key"] for sample in samples if "." not in sample["key"]}) == len(expected)
    assert truth.serials_in_cosmos(done.export(split="val")) == truth.FRANKA_VAL


def test_each_frame_sits_beside_the_action_taken_from_it(samples, sample_houses):
    for sample in samples:
        stored, action = STORED[sample["serial"]], np.load(io.BytesIO(sample["action"]))
        assert action.dtype == np.float32
        assert len(sample["frames"]) == len(action) + 2 == stored.motion.steps
        np.testing.assert_array_equal(action, stored.actions(sample_houses).astype(np.float32))
        marked = action[:, 0 if stored.batch.config == FRANKA else 9]
        for t, joint in enumerate(marked):
            serial, _, step = truth.read_mark(sample["frames"][t])
            # The action taken from frame t commands the joint to where it is at t + 1.
            assert (serial, step) == (sample["serial"], t)
            assert truth.read_joint_mark(joint) == (serial, t + 1)


def test_video_is_copied_byte_for_byte(samples, sample_houses):
    assert all(s["video"] == STORED[s["serial"]].video(sample_houses, s["name"]).read_bytes() for s in samples)


def test_a_known_point_projects_to_its_pixel_through_the_exported_cameras(samples):
    errors = {}
    for sample in samples:
        lines = np.loadtxt(io.BytesIO(sample["camera"]))
        assert lines.shape == (len(sample["frames"]), 11)
        for frame, line in zip(sample["frames"], lines, strict=True):
            if (seen := truth.landmark_pixel(frame)) is not None:
                projected = truth.project(truth.LANDMARK, truth.pose_matrix(*line[4:]), *line[:4])
                errors.setdefault(sample["name"], []).append(np.linalg.norm(projected - seen))
    assert len(errors) == 8
    assert max(np.quantile(each, 0.9) for each in errors.values()) < 1.0


def test_metas_are_what_the_stock_loader_reads(samples):
    for sample in samples:
        motion, metas = STORED[sample["serial"]].motion, sample["metas"]
        caption = f"Pick up the {motion.thing} and put it in the bowl"
        assert metas["t2w_windows"] == [{"start_frame": 0, "end_frame": motion.steps, "qwen2p5_7b_caption": caption}]
        assert (metas["nb_frames"], metas["height"], metas["width"], 3) == (motion.steps, *sample["frames"][0].shape)
        assert (metas["framerate"], metas["camera"]) == (1000 / motion.step_ms, sample["name"])
    assert {round(s["metas"]["framerate"], 2) for s in samples if s["metas"]["robot"] == "rby1"} == {10, 15.15}


def test_each_wdinfo_has_its_aspect_ratio_in_its_path(done):
    paths = [str(path) for path in done.export().rglob("wdinfo.json")]
    assert [re.search(r"aspect_ratio_(\d+_\d+)", path)[1] for path in paths] == ["16_9", "16_9"]


def test_export_json_describes_the_export(done, sample_houses):
    document = done.document()
    assert (document["format_version"], document["complete"], document["licence"]) == (1, True, "ODC-BY-1.0")
    assert document["source"]["commit"] == done.hub.branches["main"]
    assert "Ai2" in document["credit"]
    assert {name: document["counts"][name] for name in ("episodes", "samples", "succeeded")} == {
        "episodes": 7,
        "samples": 31,
        "succeeded": 6,
    }
    on_disk = truth.checksums(done.export(), leave_out=["export.json"])
    assert {name: file["sha256"] for name, file in document["files"].items()} == on_disk
    franka = document["groups"][0]
    assert franka["action_names"] == [*(f"arm_{n}" for n in range(7)), "gripper_0"]
    actions = np.vstack([STORED[serial].actions(sample_houses) for serial in truth.FRANKA_TRAIN])
    np.testing.assert_allclose(franka["stats"]["action"]["std"], actions.std(axis=0), rtol=1e-12)
    assert "would silently drop 20 of 25 clips" in document["warnings"][0]


def test_episodes_parquet_says_which_episode_is_in_which_file(done, samples):
    rows = pq.read_table(done.export() / "episodes.parquet").to_pylist()
    serial_by_key = {sample["key"]: sample["serial"] for sample in samples}
    assert sum(len(row["keys"]) for row in rows) == len(samples)
    for row in rows:
        assert row["success"] == STORED[truth.serial_of(row)].motion.success
        for key, file in zip(row["keys"], row["files"], strict=True):
            assert serial_by_key[key] == truth.serial_of(row)
            assert f"{key}.mp4".encode() in (done.export() / file).read_bytes()


def test_the_catalog_has_a_row_for_every_episode_valid_or_not(done):
    rows = {truth.serial_of(row): row for row in done.catalog()}
    assert len(done.catalog()) == len({row["episode_id"] for row in rows.values()}) == 12
    assert {serial: row["reason"] for serial, row in rows.items() if not row["valid"]} == truth.REJECTED
    assert rows[4]["detail"].endswith(
        f"house_7/episode_00000000_{truth.SHOULDER}_batch_1_of_1.mp4 has 51 frames, but traj_0 has 52 steps."
    )
    described = ("robot", "task_type", "object", "receptacle", "success", "steps", "shard_id", "downloaded")
    assert [rows[2][name] for name in described] == ["franka", "pick_and_place", "tomato", "bowl", False, 52, 0, True]
    # The sample's names take each of the simulator's forms in turn.
    named = [[rows[serial][name] for name in ("object", "receptacle", "frames")] for serial in (1, 2, 3, 4)]
    assert named == [["mug", "bowl", 122], ["tomato", "bowl", 50], ["apple", "bowl", 53], ["mug", "bowl", 50]]
    assert rows[1]["object_id"] == rows[4]["object_id"] != rows[2]["object_id"]
    assert (rows[1]["receptacle_id"], rows[4]["object_phrases"][:2]) == ("Bowl_25", ["red mug", "mug"])
    assert (rows[9]["robot"], rows[9]["fps"], rows[9]["cameras"]) == (
        "rby1",
        10,
        ["head_camera", "wrist_camera_l", "wrist_camera_r"],
    )
    assert [row["state"] for row in done.catalog("packages")] == ["validated"] * 6


def test_each_raw_folder_is_ready_for_the_molmobot_trainer(done, sample_houses):
    folder = done.home / "raw" / FRANKA / "part0" / "train"
    assert str(folder) in done.report["trainer_folders"]
    assert json.loads((folder / "valid_trajectory_index.json").read_text()) == {
        "house_1": {
            "house_1/trajectories_batch_1_of_2.h5": {"traj_0": 124, "traj_1": 52},
            "house_1/trajectories_batch_2_of_2.h5": {"traj_0": 55},
        },
        "house_7": {"house_7/trajectories_batch_1_of_1.h5": {"traj_1": 58}},
    }
    with h5py.File(folder / "house_7/trajectories_batch_1_of_1.h5") as file:
        assert file["valid_traj_mask"][()].tolist() == [False, True]
        assert file["shipped_valid_traj_mask"].shape == (0,)
        assert list(file["stats"]) == ["traj_1"]
        names = {
            key: value[()].tobytes().rstrip(b"\0").decode() for key, value in file["traj_1/obs/sensor_data"].items()
        }
    assert len(names) == 6
    assert all(name == f"episode_00000001_{key}_batch_1_of_1.mp4" for key, name in names.items())
    arms = np.vstack([STORED[serial].actions(sample_houses)[:, :7] for serial in (1, 2, 3, 5)])
    stats = json.loads((folder / "aggregated_stats.json").read_text())["actions/joint_pos/arm"]
    assert stats["count"] == len(arms)
    np.testing.assert_allclose(stats["mean"], arms.mean(axis=0), rtol=1e-12)


def test_the_shipped_mask_is_kept_beside_ours(done):
    with h5py.File(STORED[9].h5(done.home / "raw")) as file:
        assert file["shipped_valid_traj_mask"][()].tolist() == file["valid_traj_mask"][()].tolist() == [False, True]


def test_shards_are_read_by_range_at_the_pinned_commit_with_one_resolve_each(done):
    resolves = [request for request in done.hub.requests if "/resolve/" in request.path]
    assert all(done.hub.branches["main"] in request.path and "Range" not in request.headers for request in resolves)
    assert done.hub.traffic["shard_resolves"] == 4 + 1  # The package with a damaged video is fetched twice.
    assert done.report["bytes_fetched"] == done.hub.traffic["shard_bytes"]


def test_the_token_goes_to_the_hub_alone_and_is_never_stored(done):
    for request in done.hub.requests:
        expected = None if request.path.startswith("/storage/") else "Bearer hf_very_secret"
        assert request.headers.get("Authorization") == expected
    assert [path for path in done.home.rglob("*") if path.is_file() and b"hf_very_secret" in path.read_bytes()] == []


def test_status_reports_without_the_hub(done):
    (status,) = cli("status", "--home", done.home, "--json").json["recipes"]
    assert (status["state"], status["shards"], status["valid"], status["invalid"]) == ("up to date", 4, 8, 4)
    assert "8 valid, 4 invalid" in cli("status", "--home", done.home).out


def test_every_stored_table_and_document_of_ours_states_its_version(done):
    ours = [path for top in ("state", "catalog", "exports") for path in (done.home / top).rglob("*")]
    assert {json.loads(path.read_text())["format_version"] for path in ours if path.suffix == ".json"} == {1}
    schemas = [pq.read_schema(path) for path in ours if path.suffix == ".parquet"]
    assert {("object_id" in each.names, each.metadata[b"format_version"]) for each in schemas} == {
        (False, b"1"),
        (True, b"2"),
    }
