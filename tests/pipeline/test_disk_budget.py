"""`keep_raw: false` and `disk_budget`."""

import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.io.locks import FileLock
from molmo_assets.pipeline.fetching.listing import chosen_packages
from molmo_assets.recipe.reading import read_recipe
from tests.support.commands import cli
from tests.support.disk import bytes_in, peak_of
from tests.support.hubs import REPO, FaultyHub
from tests.support.town import HOUSES, VALID, exported, house_of, houses_on_disk
from tests.support.truth import SHOULDER, WRIST

STREAMING = {"keep_raw": False, "validate": {"video": "structure"}}
ONE_SHARD = {"max_shards": 1}


@pytest.fixture
def budget(town_root):
    """Room for one shard of the six, and not for one house more."""
    return int(2.3 * bytes_in(house_of(town_root, 0)))


def test_a_source_streams_through_a_small_disk_and_eviction_makes_nothing_stale(town, project, budget, executor):
    keys = STREAMING | {"disk_budget": budget}
    outlook = project.plan(**keys)
    with peak_of(project.home / "raw") as peak:
        project.bare(executor, **keys)
    assert budget / 2 < peak[0] <= outlook["peak_disk_bytes"] <= budget
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (HOUSES * len(VALID), 0)
    assert town.shard_bytes_since_last_asked() == pytest.approx(outlook["bytes_to_fetch"], rel=0.001)
    assert (project.bare(executor, **keys), project.plan(**keys)["work"]) == ({}, {})

    # Dagster has seen none of this, so every asset is materialized.
    report = project.run(source={"max_shards": 2}, **keys)
    assert (report["state"], report["trainer_folders"], town.shard_bytes_since_last_asked()) == ("up to date", [], 0)

    changed = keys | {"source": ONE_SHARD, "exports": [{"format": "cosmos", "cameras": [WRIST]}]}
    assert (
        project.plan(**changed)["shards"][0]["why"] == "its raw files were removed, and cosmos_shards needs them again"
    )
    assert "validation_mask" not in project.run(**changed)["work"]
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (2 * len(VALID), 0)


def test_a_quota_keeps_within_the_budget_too(town, project, budget, executor):
    with peak_of(project.home / "raw") as peak:
        project.bare(executor, select={"episodes": 10}, disk_budget=budget, **STREAMING)
    assert 0 < peak[0] <= budget
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (10, 0)


@pytest.fixture
def two_shards(town, project, budget, executor):
    """A job that holds nothing, and what it would claim for each of its shards."""
    project.bare(executor, source={"max_shards": 2}, disk_budget=budget, exports=[], **STREAMING)
    job = Job.load(Home.locate(project.home), read_recipe(project.folder / "mugs.yaml"))
    yield job, *({shard: chosen_packages(job, shard)} for shard in job.listed)
    job.pins.release()


def test_a_shard_gets_its_room_at_whatever_moment_the_one_before_lets_go(two_shards, budget, town_root, monkeypatch):
    job, first, second = two_shards
    (before,), (after,) = first, second
    needed, read = sum(bytes_in(house_of(town_root, number)) for number in (2, 3)), raw_cache.read_document
    monkeypatch.setattr(raw_cache, "sleep", lambda _: None)
    for moment in range(20):
        raw_cache.hold(job, first)
        reads = itertools.count()

        def read_and_let_go(path, moment=moment, reads=reads):
            document = read(path)
            if next(reads) == moment:
                raw_cache.release(job, before.key)
            return document

        with job.lock(before.key), monkeypatch.context() as patch:
            patch.setattr(raw_cache, "read_document", read_and_let_go)
            assert raw_cache.hold(job, second) == budget - needed
        raw_cache.release(job, after.key)


def test_what_has_arrived_is_kept_though_another_download_took_the_spare_room_too(two_shards, monkeypatch):
    job, first, second = two_shards
    (busy,) = first
    monkeypatch.setattr(raw_cache, "sleep", lambda _: pytest.fail("It gave up its files, to wait."))
    with monkeypatch.context() as patch:
        patch.setattr(raw_cache, "claim_on", lambda _, __, packages: {package.name: 1 for package in packages})
        raw_cache.hold(job, first | second)
    raw_cache.settle(job, first)
    with job.lock(busy.key):
        raw_cache.settle(job, second)
    assert raw_cache.held_shards(job) == [shard.key for shard in job.listed]
    assert raw_cache.held_bytes(job) > job.recipe.disk_budget


def test_a_selection_that_waits_for_one_shard_keeps_no_other_from_giving_way(two_shards, monkeypatch):
    job, first, second = two_shards
    (idle,), (busy,) = first, second
    acquire, is_waiting = FileLock.acquire, threading.Event()

    def announce(lock, *arguments, **options):
        if lock.lock_file == job.lock(busy.key).lock_file and options.get("blocking", True):
            is_waiting.set()
        return acquire(lock, *arguments, **options)

    def select():
        with job.locks([idle, busy]):
            return raw_cache.held_shards(job)

    raw_cache.hold(job, first)
    monkeypatch.setattr(raw_cache, "sleep", lambda _: pytest.fail("Each waits for the other."))
    with ThreadPoolExecutor(1) as pool, job.lock(busy.key):
        monkeypatch.setattr(FileLock, "acquire", announce)
        selection = pool.submit(select)
        assert is_waiting.wait(60)
        raw_cache.hold(job, second)
    assert selection.result() == [busy.key]


@pytest.mark.parametrize("keys", [{}, {"select": {"episodes": 24}}], ids=["whole shards", "a quota"])
def test_a_shard_that_is_larger_than_its_manifest_says_waits_for_room(
    town_root, project, executor, tmp_path, monkeypatch, keys
):
    repo = shutil.copytree(town_root / "repo", tmp_path / "repo")
    (manifest,) = repo.glob("*/train_pkgs-*.parquet")
    rows = pq.read_table(manifest)
    pq.write_table(rows.set_column(4, "inflated_size", pc.divide(rows["inflated_size"], 4)), manifest)
    with FaultyHub(REPO, repo) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        project.bare(executor, disk_budget=int(4.3 * bytes_in(house_of(town_root, 0))), **STREAMING | keys)
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (24 if keys else HOUSES * len(VALID), 0)


def test_files_that_another_recipe_holds_stay(town, project, executor):
    project.bare(executor, "keeper", source={"max_shards": 2}, select={"where": "object = 'kettle'"}, exports=[])
    (project.home / "recipes/keeper.yaml").write_text("broken for now")
    project.bare(executor, source={"max_shards": 2}, **STREAMING)
    assert houses_on_disk(project) == [2]
    town.shard_bytes_since_last_asked()
    project.bare(
        executor, "keeper", source={"max_shards": 2}, select={"where": "object = 'kettle'"}, exports=[], keep_raw=False
    )
    assert (houses_on_disk(project), town.shard_bytes_since_last_asked()) == ([], 0)


def test_raw_files_stay_until_every_export_is_safe_but_give_way_to_the_next_shard(town, project, budget):
    exports = ["cosmos", {"format": "webdataset", "check_resolution": "2x2"}]
    with peak_of(project.home / "raw") as peak:
        project.run(source={"max_shards": 2}, disk_budget=budget, exports=exports, status=2, **STREAMING)
    assert peak[0] <= budget
    assert (len(exported(project)), houses_on_disk(project)) == (4 * len(VALID), [2, 3])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep_raw": False}, "Raise it to the size of the largest shard"),
        ({"keep_raw": False, "cameras": [SHOULDER, "filler"]}, "unpacks to more than"),
        ({}, "set `keep_raw: false`"),
    ],
)
def test_a_budget_that_is_too_small_is_refused_and_never_passed(town, project, budget, executor, keys, message):
    assert "more than disk_budget" in project.plan(disk_budget=budget // 2, **keys)["warnings"][0]
    with pytest.raises(MolmoAssetsError, match=message):
        project.bare(executor, disk_budget=budget // 2, **keys)
    assert bytes_in(project.home / "raw") <= budget // 2


def test_leaving_cameras_out_lets_a_shard_fit_a_smaller_budget(town, project, budget, executor):
    project.bare(executor, source={"max_shards": 2}, cameras=[SHOULDER], disk_budget=budget // 2, **STREAMING)
    assert len(exported(project)) == 4 * len(VALID)


def cameras_on_disk(project):
    return {path.name[17:].split("_batch")[0].removesuffix("_depth") for path in project.home.glob("raw/**/*.mp4")}


def test_another_recipes_hold_spares_only_its_own_cameras(town, project, executor):
    project.bare(executor, "wrist", source=ONE_SHARD, cameras={"franka": [WRIST]}, exports=[])
    assert cameras_on_disk(project) == {WRIST}
    project.bare(executor, source=ONE_SHARD, exports=[], **STREAMING)
    assert (cameras_on_disk(project), houses_on_disk(project)) == ({WRIST}, [0, 1])


def test_raw_is_not_deleted_from_while_it_is_a_recipes_source_folder(town, project, executor):
    cli("download", project.home / "raw", "--all", "--max_part_shards", 1, "-y")
    project.bare(executor, "mine", source={"folder": str(project.home / "raw")}, exports=[])
    project.bare(executor, source=ONE_SHARD, exports=[], **STREAMING)
    assert houses_on_disk(project) == [0, 1]


def test_a_recipe_that_turns_to_keeping_raw_files_holds_them(town, project):
    for name, keep_raw in (("first", True), ("second", False), ("second", True), ("first", False)):
        project.run(name, source=ONE_SHARD, exports=[], **STREAMING | {"keep_raw": keep_raw})
    assert houses_on_disk(project) == [0, 1]
    project.run("second", source=ONE_SHARD, exports=[], **STREAMING)
    assert houses_on_disk(project) == []
    assert [json.loads(path.read_text()) for path in project.home.glob("raw/*/*/*/valid_trajectory_index.json")] == [{}]


def test_a_quota_of_one_camera_fits_a_budget_near_its_true_size(town, project, executor, tmp_path):
    keys = {"select": {"episodes": 24}, "cameras": [WRIST], "exports": [], "validate": {"video": "structure"}}
    project.bare(executor, **keys)
    needed, project.home = bytes_in(project.home / "raw"), tmp_path / "tight"
    project.bare(executor, disk_budget=int(1.1 * needed), **keys)
    assert len(houses_on_disk(project)) == HOUSES


def test_the_files_of_earlier_settings_still_count(town, project, budget, executor):
    keys = {"source": {"max_shards": 2}, "disk_budget": budget, "exports": [], "validate": {"video": "structure"}}
    project.bare(executor, select={"where": "house < 'house_2'"}, **keys)
    keys |= {"select": {"where": "true"}, "cameras": [WRIST]}
    assert "more than disk_budget" in project.plan(**keys)["warnings"][0]
    with pytest.raises(MolmoAssetsError, match="disk_budget"):
        project.bare(executor, **keys)
    assert bytes_in(project.home / "raw") <= budget
