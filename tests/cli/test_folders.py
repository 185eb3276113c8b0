import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import truth
from tests.support.commands import cli, start_cli
from tests.support.disk import file_size_limit
from tests.support.editing import edit, set_row
from tests.support.truth import SHOULDER, STORED, WRIST

INDEX = "valid_trajectory_index.json"
QUICK = ["--video-check", "structure", "--num-workers", 1]


@pytest.fixture
def split(houses):
    return houses / FRANKA / "part0/train"


def stored(serial, root, name="valid_traj_mask"):
    with h5py.File(STORED[serial].h5(root)) as file:
        return file[name][()].tolist() if name in file else None


def indexed(folder):
    index = json.loads((folder / INDEX).read_text())
    return {(path, traj) for files in index.values() for path, lengths in files.items() for traj in lengths}


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
def test_validate_names_every_rejection_and_writes_masks_and_index(houses, decoder):
    if decoder == "decord":
        pytest.importorskip("decord", reason="decord has no wheel for this platform")
    (houses / ".DS_Store").touch()
    STORED[1].h5(houses).with_name("._trajectories_batch_1_of_2.h5").touch()
    STORED[3].h5(houses).write_bytes(b"broken")
    report = cli("validate", houses, "--json", "--decoder", decoder).json
    assert [report[name] for name in ("files", "valid", "invalid", "unreadable_files")] == [9, 9, 4, 1]

    def place(serial):
        return STORED[serial].h5(houses).relative_to(houses).as_posix()

    expected = {(place(serial), STORED[serial].traj): reason for serial, reason in truth.REJECTED.items()}
    assert {(each["file"], each["traj"]): each["reason"] for each in report["rejections"]} == expected | {
        (place(3), None): "h5_unreadable"
    }
    assert indexed(houses) == {
        (place(serial), f"traj_{STORED[serial].traj}") for serial in (1, 2, 5, 6, 8, 10, 11, 13, 14)
    }
    assert json.loads((houses / INDEX).read_text())["house_9"] == {place(8): {"traj_0": 52}}
    assert [stored(serial, houses) for serial in (1, 4, 6)] == [[True, True], [False, True], [True, False]]
    assert "molmo-assets repair" in report["warnings"][0]


def test_a_dry_run_writes_nothing_and_its_summary_has_codes_and_sentences(split):
    before = truth.checksums(split)
    result = cli(
        "validate", split, "--dry-run", "--check-visibility", SHOULDER, "pickup_obj", "--min-steps", 53, *QUICK
    )
    assert "too_short: house_1/trajectories_batch_1_of_2.h5 traj_1: it has 52 steps, fewer than 53." in result.out
    assert "3 valid and 2 invalid episodes in 3 h5 files" in result.out
    assert "Would repair 5 episodes" in cli("repair", split, "--dry-run").out
    assert truth.checksums(split) == before


def test_the_shipped_mask_outlives_every_write_and_our_own_mask_never_passes_for_it(houses):
    folder = houses / RBY1
    cli("validate", folder, "--ignore-shipped-mask", *QUICK)
    assert (stored(9, houses), stored(9, houses, "shipped_valid_traj_mask")) == ([True, True], [False, True])
    cli("validate", folder, "--min-steps", 500, *QUICK)
    assert stored(11, houses) == [False, False]
    cli("validate", folder, *QUICK)
    assert (stored(9, houses), stored(11, houses)) == ([False, True], [True, True])


def test_no_overwrite_and_index_only_keep_existing_masks(houses):
    folder = houses / RBY1
    result = cli("validate", folder, "--index-only", *QUICK)
    assert (len(indexed(folder)), stored(11, houses), "no mask" in result.err) == (1, None, True)
    report = cli("validate", folder, "--no-overwrite", "--min-steps", 500, "--json", *QUICK).json
    assert report["reasons"] == {"too_short": 2, "existing_mask": 1}
    assert (stored(9, houses), stored(11, houses), report["index"]) == ([False, True], [False, False], None)


def test_a_folder_with_some_cameras_can_be_validated(split):
    for video in split.rglob("*randomiz*"):
        video.unlink()
    assert "--cameras" in cli("validate", split, *QUICK).err
    assert cli("validate", split, "--json", *QUICK, "--cameras", WRIST).json["valid"] == 5
    assert cli("validate", split, "--json", "--no-video").json["valid"] == 5


def test_linked_houses_are_followed_and_keep_their_links(split, tmp_path):
    (tmp_path / "view").mkdir()
    (tmp_path / "view/house_1").symlink_to(split / "house_1")
    (tmp_path / "view/loop").symlink_to(tmp_path / "view")
    (split / "house_1/trajectories_batch_2_of_2.h5").chmod(0o640)
    assert cli("validate", tmp_path / "view", "--json", *QUICK).json["valid"] == 3
    assert (split / "house_1/trajectories_batch_2_of_2.h5").stat().st_mode & 0o777 == 0o640


def test_repair_names_each_video_once(split, houses):
    assert cli("repair", split, "--json").json["repaired"] == 5
    with h5py.File(STORED[5].h5(houses)) as file:
        names = {stream: row[()] for stream, row in file["traj_1/obs/sensor_data"].items()}
    assert names.keys() == {*STORED[5].motion.rig.cameras, f"{WRIST}_depth"}
    for stream, row in names.items():
        assert row.tobytes() == f"episode_00000001_{stream}_batch_1_of_1.mp4".encode().ljust(100, b"\0")
    assert cli("repair", split, "--json").json["repaired"] == 0
    assert cli("validate", split, "--json", *QUICK).json["warnings"] == []


def test_stats_are_what_the_trainer_reads(split, houses):
    assert "Run `molmo-assets validate`" in cli("stats", split, status=2).err
    cli("validate", split, *QUICK)
    cli("stats", split, "--keys", "actions", "obs/agent/qpos", "obs/extra/tcp_pose", "--num-workers", 2)
    aggregated = json.loads((split / "aggregated_stats.json").read_text())
    episodes = [STORED[serial] for serial in (1, 2, 3, 5)]
    columns = {
        "actions/joint_pos/arm": [each.actions(houses)[:, :7] for each in episodes],
        "obs/agent/qpos/gripper": [
            [row["gripper"] for row in each.rows(houses, "obs/agent/qpos")] for each in episodes
        ],
        "obs/extra/tcp_pose": [each.array(houses, "obs/extra/tcp_pose") for each in episodes],
    }
    for key, pieces in columns.items():
        values = np.vstack(pieces).astype(np.float64)
        assert list(aggregated[key]) == ["mean", "std", "min", "max", "count", "sum", "sum_sq", "q01", "q99"]
        assert aggregated[key]["count"] == len(values)
        for name, expected in {"mean": values.mean(0), "std": values.std(0), "sum_sq": (values**2).sum(0)}.items():
            np.testing.assert_allclose(aggregated[key][name], expected, rtol=1e-12, atol=1e-15)
        np.testing.assert_allclose(aggregated[key]["q01"], np.quantile(values, 0.01, axis=0), rtol=2e-3, atol=1e-6)
    assert "actions/joint_pos_rel/gripper" not in aggregated
    with h5py.File(STORED[5].h5(houses)) as file:
        assert list(file["stats"]) == ["traj_1"]
        assert (
            json.loads(file["stats/traj_1/actions/joint_pos"][()])["arm"]["max"]
            == columns["actions/joint_pos/arm"][3].max(0).tolist()
        )
        assert file["stats/traj_1/obs/extra/tcp_pose/count"][()] == 58


def test_stats_flags_and_mistakes(split, houses, tmp_path):
    cli("validate", split, *QUICK)
    before = truth.checksums(split)
    assert "Did you mean 'obs/agent/qpos'?" in cli("stats", split, "--keys", "obs/agent/qpo", status=1).err
    assert cli("stats", split, "--dry-run", "--json").json["episodes"] == 4
    assert truth.checksums(split) == before
    (tmp_path / "keys.txt").write_text("obs/agent/qvel\r\n\r\n", encoding="utf-8-sig")
    cli("stats", split, "--keys-file", tmp_path / "keys.txt", "--aggregate-only")
    assert truth.checksums(split, leave_out=["aggregated_stats.json"]) == before
    edit(STORED[2], houses, lambda group: set_row(group, "obs/agent/qpos", 1, b"{"))
    report = cli("stats", split, "--json", status=1).json
    assert (report["episodes"], len(report["failures"])) == (3, 1)


def test_a_full_disk_damages_no_file(split):
    before = truth.checksums(split)
    with start_cli("validate", split, *QUICK, preexec_fn=file_size_limit(50_000)) as run:
        _, errors = run.communicate()
    assert (run.returncode, "the disk is full" in errors, "Traceback" in errors) == (1, True, False)
    assert truth.checksums(split) == before


def test_a_kill_in_mid_write_damages_no_file(split, houses):
    code = (
        "import os, pathlib, sys\n"
        "from molmo_assets.sources.molmobot.trainer.file_tasks import write_mask\n"
        "from molmo_assets.sources.molmobot.layout import find_batch_files\n"
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), 9))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))\n"
        "write_mask((next(find_batch_files(pathlib.Path(sys.argv[1]))), [True, True]))"
    )
    before = truth.checksums(split)
    assert subprocess.run([sys.executable, "-c", code, split], check=False).returncode == -9
    assert truth.checksums(split).items() > before.items()
    cli("validate", split, *QUICK)
    assert truth.checksums(split).keys() == {*before, INDEX}


@pytest.mark.parametrize("command", ["validate", "repair"])
def test_a_folder_without_episodes_is_bad_usage(tmp_path, command):
    assert "holds no traj*.h5 files" in cli(command, tmp_path, status=2).err
    assert "is not a folder" in cli(command, tmp_path / "none", status=2).err


@pytest.mark.parametrize("command", ["validate", "repair"])
def test_a_misspelt_camera_is_refused_before_any_write(split, command):
    before = truth.checksums(split)
    assert f"Did you mean '{WRIST}'?" in cli(command, split, "--cameras", "wrist_camera_zed", status=2).err
    assert truth.checksums(split) == before
