"""After any misfortune, a rerun ends with the export of a clean run."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import dagster as dg
import h5py
import pytest
import zstandard

from molmo_assets import MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import house_package
from tests.support import truth
from tests.support.commands import Project, cli, start_cli
from tests.support.disk import bytes_in, file_size_limit
from tests.support.stress import SEED, scaled
from tests.support.town import VALID, exported, house_of, houses_on_disk, pack_town
from tests.support.truth import WRIST

COMMON = {
    "source": {"max_shards": 2},
    "cameras": [WRIST],
    "exports": ["cosmos", "lerobot", {"format": "webdataset", "buffer": "8s8"}],
}
RECIPES = {
    "all": COMMON,
    "filtered": COMMON | {"select": {"where": "success"}, "keep_raw": False, "disk_budget": "6MB"},
    "quota": COMMON | {"select": {"episodes": 5}},
}
EPISODES = {"all": 16, "filtered": 12, "quota": 5}
"""The town's short videos are of a camera that is not chosen."""
KINDS = scaled(["all"], list(RECIPES))
DAGSTER_BYTES = 1_000_000
HUB_FAULTS = [
    "drop",
    "stall",
    "trickle",
    "garble",
    "garble_inside",
    "gzip",
    "expire",
    "ignore_range",
    "wrong_range",
    (416, {}),
    (500, {}),
    (503, {}),
    (429, {"Retry-After": "1"}),
]


def payloads(project):
    """All that a trainer reads. LeRobot's ledger is left out: it remembers what was published before."""
    found = truth.checksums(project.home / "exports/mugs")
    return {name: digest for name, digest in found.items() if not name.endswith("ledger.json")}


@pytest.fixture
def clean(town, tmp_path, executor):
    def payloads_of(kind):
        (tmp_path / "clean").mkdir()
        project = Project(tmp_path / "clean")
        project.bare(executor, **RECIPES[kind])
        found = payloads(project)
        for export in ("cosmos", "lerobot", "webdataset"):
            assert len(exported(project, export)) == EPISODES[kind]
            assert any(name.startswith(export) and name.endswith((".tar", ".mp4")) for name in found)
        return found

    return payloads_of


def progress_of(home):
    """A count that rises all through a run. Files come and go while it is taken."""
    return sum(len(names) for folder in ("state", "raw", "exports") for _, _, names in os.walk(home / folder))


@pytest.mark.parametrize("kind", KINDS)
def test_kill_9_at_random_moments(clean, project, kind):
    expected, chance, kills = clean(kind), random.Random(f"{SEED} {kind}"), 0
    project.stores_runs, wanted = True, scaled(2, 34)
    while kills < wanted:
        shutil.rmtree(project.home, ignore_errors=True)
        while kills < wanted:
            with start_cli("run", project.recipe(**RECIPES[kind]), "--home", project.home) as run:
                # By progress, since most of a timer's moments would fall into Python's start.
                start, steps = progress_of(project.home), chance.randint(1, scaled(60, 25))
                while run.poll() is None and abs(progress_of(project.home) - start) < steps:
                    time.sleep(0.005)
                time.sleep(chance.uniform(0, 0.05))
                run.kill()
                said = run.stderr.read()
            if run.returncode != -signal.SIGKILL:
                assert run.returncode == 0, said
                break
            kills += 1
        assert project.run(**RECIPES[kind])["state"] == "up to date"
        assert payloads(project) == expected
        with dg.DagsterInstance.from_config(str(project.home / "dagster")) as instance:
            assert all(run.is_finished for run in instance.get_runs())


@pytest.mark.parametrize("largest_file", scaled([150_000], [0, 4_000, 60_000, 150_000, 300_000, 500_000, 900_000]))
def test_a_limit_on_file_size(clean, project, largest_file):
    """A full disk that needs no mount: writes fail half way, in workers and in Dagster's databases too."""

    with start_cli(
        "run", project.recipe(**COMMON), "--home", project.home, preexec_fn=file_size_limit(largest_file)
    ) as run:
        _, said = run.communicate()
    assert (run.returncode, "the disk is full" in said, "Traceback" in said) == (1, True, False), said
    project.stores_runs = True
    assert project.run(**COMMON)["state"] == "up to date"
    assert payloads(project) == clean("all")


FILL_THEN_GROW = """
mount -t tmpfs -o "size=$1" none disk
"$2" -m molmo_assets run mugs.yaml --home disk/home 2>said || echo $? >status
mount -o remount,size=1G disk
"$2" -m molmo_assets run mugs.yaml --home disk/home
cp -r disk/home home
"""


@pytest.mark.skipif(scaled(True, False), reason="the test above is its short form: make stress")
@pytest.mark.parametrize("tenths", [1, 4, 7, 9])
def test_a_disk_that_really_fills(clean, project, tmp_path, tenths):
    (tmp_path / "disk").mkdir()
    with_own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*with_own_mounts, "mount -t tmpfs none disk"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("this machine lets no process have mounts of its own")
    expected, _ = clean("all"), project.recipe(**COMMON)
    size = (bytes_in(tmp_path / "clean/home") + DAGSTER_BYTES) * tenths // 10
    subprocess.run([*with_own_mounts, FILL_THEN_GROW, "sh", str(size), sys.executable], cwd=tmp_path, check=True)
    status, said = ((tmp_path / name).read_text() for name in ("status", "said"))
    assert (status, "Traceback" in said, "free some space" in said.lower()) == ("1\n", False, True), said
    assert payloads(project) == expected


@pytest.mark.skipif(scaled(True, False), reason="test_store.py has the short form: make stress")
@pytest.mark.parametrize("kinds", [(a, b) for a in RECIPES for b in RECIPES], ids="-".join)
def test_two_runs_on_one_home(clean, project, kinds):
    """Of one kind, they are the same recipe twice."""
    recipes = [project.recipe("mugs" if kind == kinds[0] else "other", **RECIPES[kind]) for kind in kinds]
    runs = [start_cli("run", recipe, "--home", project.home, "--json") for recipe in recipes]
    assert [json.loads(run.communicate()[0]).get("state") for run in runs] == ["up to date"] * 2
    assert payloads(project) == clean(kinds[0])


@pytest.mark.parametrize("turn", range(scaled(1, 4)))
@pytest.mark.parametrize("kind", scaled(["filtered"], list(RECIPES)))
def test_every_hub_fault_mixed(clean, town, town_root, project, executor, kind, turn):
    """With checksums in the zstd frames, without which nothing can tell altered bytes from the true ones."""
    tars = (zstandard.decompress(house_package(house_of(town_root, number))) for number in range(4))
    town.publish(pack_town(project.folder / "repo", map(zstandard.ZstdCompressor(write_checksum=True).compress, tars)))
    expected, faults = clean(kind), HUB_FAULTS * 2
    random.Random(f"{SEED} {kind} {turn}").shuffle(faults)
    for fault in faults:
        town.fail(fault)
    for _ in range(len(faults)):
        with suppress(MolmoAssetsError):
            project.bare(executor, **RECIPES[kind])
            break
    assert payloads(project) == expected


def test_damage_on_the_way_without_a_checksum_is_mended_by_a_second_fetch(town, project, executor):
    town.fail("garble_inside", times=2)
    project.bare(executor, source={"max_shards": 1})
    assert not town.faults
    assert exported(project) == [(house, traj) for house in (0, 1) for traj in VALID]


def test_a_package_that_comes_again_must_be_as_it_was_judged(town, project, executor):
    def raw_after_coming_again(name, fault):
        (again := Project(project.folder / name)).folder.mkdir()
        again.bare(executor, source={"max_shards": 1}, keep_raw=False)
        town.fail(fault)
        again.bare(executor, source={"max_shards": 1}, exports=["radym"])
        return [truth.checksums(house) for house in sorted(again.home.glob("raw/*/*/*/house_*"))]

    expected = raw_after_coming_again("sound", None)
    assert raw_after_coming_again("garbled", "garble_inside") == expected
    assert (len(expected), town.faults) == (2, [])


def test_raw_files_that_another_recipe_evicts_after_planning_are_fetched_again(town, project, executor, monkeypatch):
    one_shard = {"source": {"max_shards": 1}}

    def evict(*_):
        monkeypatch.setattr(Progress, "begin_shards", begin_shards)
        project.bare(executor, "other", keep_raw=False, **one_shard)
        assert houses_on_disk(project) == []

    project.bare(executor, keep_raw=False, **one_shard)
    project.bare(executor, "other", keep_raw=True, **one_shard)
    begin_shards = Progress.begin_shards
    monkeypatch.setattr(Progress, "begin_shards", evict)
    assert project.bare(executor, keep_raw=True, **one_shard)["downloaded"] == 1
    assert (houses_on_disk(project), project.status()["state"]) == ([0, 1], "up to date")


def delete(path, _):
    path.unlink()


def cut(path, chance):
    os.truncate(path, chance.randrange(path.stat().st_size))


def alter(path, chance):
    with path.open("r+b") as file:
        byte = file.read()[place := chance.randrange(path.stat().st_size)]
        file.seek(place)
        file.write(bytes([byte ^ 1 << chance.randrange(7)]))


@pytest.mark.parametrize("kind", KINDS)
def test_files_deleted_or_altered_behind_our_back(town, project, executor, kind):
    project.bare(executor, **RECIPES[kind])
    expected, chance = payloads(project), random.Random(f"{SEED} {kind}")
    for _ in range(scaled(4, 60)):
        done = []
        for folder in ("raw", "exports", "state", "state", "catalog", "trainer"):
            files = sorted(
                path for path in (project.home / folder).rglob("*") if path.is_file() and path.stat().st_size
            )
            for path in chance.sample(files, min(len(files), 2)):
                (harm := chance.choice([delete, cut, alter, alter]))(path, chance)
                done.append(f"{harm.__name__} {path.relative_to(project.home)}")
        project.bare(executor, **RECIPES[kind])
        assert payloads(project) == expected, done
    assert cli("verify", project.home / "exports", "--json").json["ok"]


def test_an_altered_video_or_action_is_fetched_again_before_it_is_exported(town, project, executor):
    project.bare(executor, **COMMON)
    expected = payloads(project)
    alter(next(project.home.glob("raw/*/*/*/house_0/episode_00000000_wrist*mini_batch*")), random.Random(0))
    with h5py.File(next(project.home.glob("raw/*/*/*/house_3/*.h5")), "r+") as file:
        file["traj_0/actions/joint_pos"][5] = file["traj_0/actions/joint_pos"][6]
    shutil.copyfile(*(next(project.home.glob(f"raw/*/*/*/house_{number}/*.h5")) for number in (2, 1)))
    shutil.rmtree(project.home / "exports")
    project.bare(executor, **COMMON)
    assert payloads(project) == expected


def test_a_copied_home_and_odd_paths_and_litter_change_nothing(town_root, project, executor, tmp_path):
    data = tmp_path / "my données [v2]*"
    for number in (0, 1):
        house = shutil.copytree(house_of(town_root, number), tmp_path / f"elsewhere/house_{number}")
        for litter in (".DS_Store", "._trajectories_batch_1_of_1.h5"):
            (house / litter).write_bytes(b"\0\5\26\7")
        (data / "train").mkdir(parents=True, exist_ok=True)
        (data / "train" / house.name).symlink_to(house)
    keys = RECIPES["quota"] | {"source": {"folder": data.name, "configs": None}}
    project.home = tmp_path / "a [hôme] *"
    assert project.run(**keys)["chosen"] == 5
    assert project.query("SELECT count(*) AS n FROM episodes") == [{"n": 8}]
    expected = payloads(project)
    project.home = shutil.copytree(project.home, tmp_path / "copy", copy_function=shutil.copy)
    assert not any(stage.endswith(("_shards", "_mask")) for stage in project.run(**keys)["work"])
    assert payloads(project) == expected
