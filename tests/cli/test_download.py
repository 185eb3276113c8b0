import collections
import shutil
import signal

import pytest
import zstandard

from molmo_assets.demo.packing import house_package, pack_repo, tar_bytes, write_split
from molmo_assets.demo.sample import DOOR, FRANKA, RBY1, RBY1_OPEN
from tests.support import truth
from tests.support.commands import cli, start_cli
from tests.support.disk import file_size_limit
from tests.support.editing import edit, edit_scene
from tests.support.truth import SHOULDER, STORED, WRIST


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def files_in(folder):
    return {name: digest for name, digest in truth.checksums(folder).items() if not name.startswith(".molmo-assets")}


def houses_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/part*/*/*"))


def test_list_reads_the_repos_own_files(hub, sample_houses, tmp_path):
    write_split(tmp_path / "new", "NewConfig", "test", [[(0, "a", b"x" * 10), (2, "a", b"x" * 30)], [(2, "b", b"x")]])
    write_split(tmp_path / "new" / "shards", "OldCopy", "train", [[(0, "a", b"x")]])
    hub.publish(tmp_path / "new", "next")
    (row,) = cli("list", "--revision", "next", "--json").json
    sizes = {"bytes": 41, "inflated_bytes": 41, "largest_package_bytes": 30, "commit": hub.branches["next"]}
    assert row == {"config": "NewConfig", "split": "test", "packages": 3, "parts": 2, "shards": 2} | sizes
    lines = [line.split()[:5] for line in cli("list").out.splitlines()[2:7]]
    assert lines == [
        [DOOR, "train", "1", "1", "1"],
        [FRANKA, "train", "3", "2", "2"],
        [FRANKA, "val", "1", "1", "1"],
        [RBY1_OPEN, "train", "1", "1", "1"],
        [RBY1, "train", "2", "2", "1"],
    ]
    assert hub.traffic["shard_bytes"] == 0


def test_download_gives_the_official_layout_and_a_second_run_fetches_nothing(hub, sample_houses, dest):
    assert cli("download", dest, "--all", "-y", "--json").json["fetched"] == 8
    assert files_in(dest) == files_in(sample_houses)
    assert hub.traffic["shard_resolves"] == 6
    hub.shard_bytes_since_last_asked()
    assert "0 of 8 packages to fetch" in cli("download", dest, "--all").err
    assert hub.shard_bytes_since_last_asked() == 0


@pytest.mark.parametrize(
    ("flags", "houses"),
    [
        (["--part", 1], ["part1/train/house_7"]),
        (["--split", "val"], ["part0/val/house_9"]),
        (
            ["--split", "train", "--max_part_shards", 1],
            ["part0/train/house_1", "part0/train/house_7", "part1/train/house_7"],
        ),
    ],
)
def test_flags_choose_the_packages(hub, dest, flags, houses):
    cli("download", dest, "--config", FRANKA, "-y", *flags)
    assert houses_in(dest) == [f"{FRANKA}/{house}" for house in houses]


def test_neighbours_share_a_request_and_max_part_shards_counts_in_each_part(hub, dest, tmp_path):
    def package(part, house):
        return part, f"house_{house}.tar.zst", zstandard.compress(tar_bytes([(f"house_{house}/traj.h5", b"x")]))

    shards = [[package(0, house) for house in range(160)], [package(0, 200), package(1, 0)], [package(1, 1)]]
    write_split(tmp_path / "many", "C", "train", shards)
    hub.publish(tmp_path / "many")
    cli("download", dest, "--all", "--max_part_shards", 1, "-y")
    assert collections.Counter(house.split("/")[1] for house in houses_in(dest)) == {"part0": 160, "part1": 1}
    assert hub.traffic["shard_requests"] == 2


@pytest.mark.parametrize(("answer", "status"), [("n\n", 2), ("", 2), ("\n", 0), ("y\n", 0)])
def test_it_shows_the_size_and_asks_first(hub, dest, answer, status):
    assert "MB unpacked.\nDownload? [Y/n]" in cli("download", dest, "--config", RBY1, answer=answer, status=status).err
    assert dest.exists() == (hub.traffic["shard_bytes"] > 0) == (status == 0)


def test_more_cameras_later_add_only_their_videos(hub, dest):
    flags = ["download", dest, "--config", FRANKA, "--split", "val", "-y", "--cameras", WRIST]
    cli(*flags)
    h5 = STORED[8].h5(dest)
    assert len(list(h5.parent.iterdir())) == 3
    h5.write_bytes(edited := h5.read_bytes() + b"with a mask by now")
    cli(*flags, SHOULDER)
    assert (len(list(h5.parent.iterdir())), h5.read_bytes()) == (4, edited)
    assert f"Did you mean '{SHOULDER}'?" in cli(*flags, "droid_shoulder_light", status=2).err


def test_bad_packages_are_absent_and_named_while_the_rest_arrive(hub, sample_houses, dest, tmp_path):
    good, other = (house_package(STORED[serial].h5(sample_houses).parent) for serial in (5, 1))
    escaping = zstandard.compress(tar_bytes([("house_3/traj.h5", b"x"), ("../../../../escaped", b"x")]))
    packages = [(0, "cut", other[:-3]), (0, "escaping", escaping), (0, "good", good)]
    write_split(tmp_path / "bad", FRANKA, "train", [packages])
    hub.publish(tmp_path / "bad")
    report = cli("download", dest, "--all", "-y", "--json", status=1).json
    assert [failure.split()[0] for failure in report["failures"]] == ["part0/cut", "part0/escaping"]
    assert (report["missing"], houses_in(dest)) == (2, [f"{FRANKA}/part0/train/house_7"])
    assert not list(tmp_path.rglob("escaped"))


def test_a_resumed_download_reads_only_the_missing_bytes(hub, sample_houses, dest):
    hub.fail((418, {}), f"{FRANKA}/train_shards/00001.tar?")
    assert "1 are MISSING" in cli("download", dest, "--all", "-y", status=1).out
    hub.shard_bytes_since_last_asked()
    hub.fail("garble")
    cli("download", dest, "--all", "-y")
    # Twice, since a package that was damaged on the way is fetched once more.
    size = len(house_package(STORED[6].h5(sample_houses).parent))
    assert size < hub.shard_bytes_since_last_asked() <= 2 * size
    assert files_in(dest) == files_in(sample_houses)


def test_too_little_free_disk_is_said_before_any_byte_is_fetched(hub, dest, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "but the disk has 1.0 kB free" in cli("download", dest, "--all", "-y", status=1).err
    assert hub.traffic["shard_bytes"] == 0


def test_a_disk_that_fills_leaves_no_half_package(hub, sample_houses, dest):
    with start_cli("download", dest, "--all", "-y", preexec_fn=file_size_limit(100_000)) as run:
        _, errors = run.communicate()
    assert (run.returncode, "the disk is full" in errors, "Traceback" in errors) == (1, True, False)
    assert houses_in(dest) == []
    cli("download", dest, "--all", "-y")
    assert files_in(dest) == files_in(sample_houses)


def test_two_repos_never_share_a_folder(hub, dest):
    cli("download", dest, "--config", RBY1, "-y")
    hub.repo = "other/repo"
    assert "must not mix" in cli("download", dest, "--all", "--repo", "other/repo", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--config NAME or --all"),
        (["--config", "RBY1PickAndPlace"], f"Did you mean '{RBY1}'?"),
        (["--all", "--part", 7], "no part 7"),
    ],
)
def test_bad_usage_is_status_2(hub, dest, flags, message):
    assert message in cli("download", dest, *flags, status=2).err


def test_a_changed_shard_loses_nothing_until_its_replacement_is_there(hub, houses, dest, tmp_path):
    flags = ["download", dest, "--config", FRANKA, "--split", "train", "-y"]
    cli(*flags)
    before = files_in(dest)
    edit(STORED[5], houses, lambda group: edit_scene(group, task_description="New"))
    STORED[3].h5(houses).unlink()
    pack_repo(houses, tmp_path / "second", packages_per_shard=3)
    hub.publish(tmp_path / "second")
    hub.fail((418, {}), times=9)
    assert "1 shard changed on the hub" in cli(*flags, status=1).err
    assert files_in(dest) == before
    hub.faults.clear()
    cli(*flags, "--part", 0, "--cameras", WRIST)
    assert files_in(dest) == {name: digest for name, digest in files_in(houses).items() if name in before}


def test_prepared_h5_files_of_another_downloader_stay_and_wrong_or_cut_ones_do_not(hub, houses):
    cli("repair", houses / FRANKA / "part0/train")
    edit(STORED[3], houses, lambda group: edit_scene(group, task_description="Not what the hub has"))
    prepared = STORED[1].h5(houses).read_bytes()
    flags = ["download", houses, "--config", FRANKA, "-y", "--json"]
    cli(*flags)
    assert STORED[1].h5(houses).read_bytes() == prepared
    assert b"Not what the hub has" not in STORED[3].h5(houses).read_bytes()
    STORED[1].h5(houses).write_bytes(prepared[:1000])
    assert cli(*flags).json["fetched"] == 1
    assert len(STORED[1].rows(houses, "obs/agent/qpos")) == 124


def test_two_packages_with_the_same_file_never_overwrite_each_other(hub, dest, tmp_path):
    rivals = [(0, name, zstandard.compress(tar_bytes([("house_1/traj.h5", name.encode())]))) for name in "ab"]
    write_split(tmp_path / "rivals", "C", "train", [rivals])
    hub.publish(tmp_path / "rivals")
    for _ in range(2):
        assert "and so does part0/a" in cli("download", dest, "--all", "-y", status=1).err
    assert (dest / "C/part0/train/house_1/traj.h5").read_text() == "a"


def test_a_misspelt_camera_stops_after_one_shard(hub, dest):
    assert (
        f"Did you mean '{WRIST}'?"
        in cli("download", dest, "--config", FRANKA, "-y", "--cameras", "wrist_camera_zed", status=2).err
    )
    assert hub.traffic["shard_resolves"] == 1


def test_a_long_wait_is_announced_and_ctrl_c_ends_it(hub, dest):
    hub.fail((429, {"RateLimit": '"resolvers";r=0;t=300'}), times=20)
    with start_cli("download", dest, "--all", "-y") as run:
        try:
            assert any("Waiting 300 s: the hub's rate limit" in line for line in run.stderr)
            run.send_signal(signal.SIGINT)
            assert run.wait(timeout=100) == 130
        finally:
            run.kill()


def test_a_shard_that_the_repo_lacks_is_named(hub, sample_repo, dest, tmp_path):
    (shutil.copytree(sample_repo, tmp_path / "repo") / FRANKA / "val_shards/00000.tar").unlink()
    hub.publish(tmp_path / "repo")
    (failure,) = cli("download", dest, "--config", FRANKA, "--split", "val", "-y", "--json", status=1).json["failures"]
    assert "val_shards/00000.tar is in a manifest, but not in the repo" in failure
