"""`select.where` and `select.commercial_only`."""

import json
import random
import shutil
from itertools import pairwise

import h5py
import numpy as np
import pytest
import zstandard

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.demo.packing import house_package
from molmo_assets.demo.sample import FRANKA
from molmo_assets.pipeline.fetching.fetch import keep_prefix
from molmo_assets.sources.molmobot.prefixes import read_prefix
from tests.support import truth
from tests.support.commands import cli
from tests.support.disk import decay
from tests.support.town import (
    HOUSES,
    VALID,
    WITH_A_KETTLE,
    exported,
    house_of,
    houses_on_disk,
    pack_town,
    package_of_batches,
    write_commercial,
)
from tests.support.truth import WRIST

KETTLES = {"where": "success AND object = 'kettle'"}
TWO_SHARDS = {"max_shards": 2}


def h5_bytes(town_root):
    return sum(len(zstandard.compress(path.read_bytes())) for path in town_root.glob("houses/*/*/*/*/*.h5"))


def test_videos_are_fetched_only_for_packages_with_a_chosen_episode_and_no_byte_twice(town, project, town_root):
    report = project.run(source=TWO_SHARDS, select=KETTLES, cameras=[WRIST])
    assert (report["state"], report["chosen"], report["bytes_fetched"]) == (
        "up to date",
        1,
        town.traffic["shard_bytes"],
    )
    assert (exported(project), houses_on_disk(project)) == ([(2, 3)], [2])
    assert truth.serials_in_cosmos(project.export()) == {4}
    assert [path.name for path in project.home.rglob("*.mp4") if WRIST not in path.name] == []
    assert not list(project.home.glob("state/recipes/mugs/heads/*/*/*/*"))

    packages = project.catalog("packages")
    assert [row["state"] for row in packages] == ["scouted", "scouted", "validated", "scouted"]
    ranges = [
        r.headers["Range"][6:].split("-") for r in town.requests if r.is_for_shard_bytes and "00001.tar" in r.path
    ]
    spans = sorted((int(start), int(end) + 1) for start, end in ranges)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    assert report["bytes_fetched"] < packages[2]["size"] + 3 * (1.3 * h5_bytes(town_root) / HOUSES + 256_000)

    rows = project.query("SELECT house, downloaded, valid, count(*) AS n FROM episodes GROUP BY ALL ORDER BY ALL")
    assert [list(row.values()) for row in rows if row["house"] in ("house_1", "house_2")] == [
        ["house_1", False, None, 4],
        ["house_2", True, True, 4],  # Only the wrist camera is checked, and the short video is another's.
    ]
    (folder,) = report["trainer_folders"]
    assert folder.endswith(f"trainer/mugs/{FRANKA}/part0/train")
    index = json.loads((project.home / folder / "valid_trajectory_index.json").read_text())
    assert index == {"house_2": {"house_2/trajectories_batch_1_of_1.h5": {"traj_3": 20}}}
    assert project.run(source=TWO_SHARDS, select=KETTLES, cameras=[WRIST])["work"] == {}


def test_what_is_scouted_serves_every_later_filter_and_recipe(town, project, town_root, executor):
    project.bare(executor, select={"where": "object = 'piano'"})
    assert 0 < town.shard_bytes_since_last_asked() <= 1.3 * h5_bytes(town_root) + HOUSES * 256_000
    assert (exported(project), houses_on_disk(project), len(project.catalog())) == ([], [], 4 * HOUSES)
    assert "no episode fits `select`" in project.document()["warnings"][0]

    project.bare(executor, "other", select={"where": "steps > 999 OR idle_share > 1"})
    assert town.shard_bytes_since_last_asked() == 0
    outlook = project.plan(select=KETTLES)
    assert (outlook["is_exact"], outlook["packages_to_fetch"], outlook["episodes_known"]) == (True, 2, 2)
    work = project.bare(executor, select=KETTLES)
    assert town.shard_bytes_since_last_asked() == outlook["bytes_to_fetch"]
    assert (exported(project), work["cosmos_shards"]) == ([(house, 3) for house in WITH_A_KETTLE], 2)


@pytest.mark.parametrize("format", ["cosmos", "lerobot"])
def test_narrowing_removes_what_no_longer_belongs_down_to_nothing(town, project, executor, format):
    def files_left(where):
        project.bare(executor, source=TWO_SHARDS, select={"where": where}, exports=[format])
        assert cli("verify", project.export(format), "--json", "--num-workers", 1).json["ok"]
        return set(truth.checksums(project.export(format), ()))

    files_left("valid")
    assert exported(project, format) == [(house, traj) for house in range(4) for traj in VALID]
    town.shard_bytes_since_last_asked()
    assert files_left("NOT success AND house < 'house_3'") == {"export.json", *project.document(format)["files"]}
    assert exported(project, format) == [(0, 1), (1, 1), (2, 1)]
    assert files_left("false") == {"export.json", "episodes.parquet", "README.md"}
    assert town.shard_bytes_since_last_asked() == 0


ORDERS = {
    "h5 first": lambda batch, is_video: (is_video, batch),
    "videos first": lambda batch, is_video: (not is_video, batch),
    "batch by batch": lambda batch, is_video: (batch, is_video),
    "one h5 last": lambda batch, is_video: (batch.startswith("3") and not is_video, is_video),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_package_in_another_member_order_gives_the_same_answer(town, project, town_root, tmp_path, executor, order):
    batches = ["1_of_3", "2_of_3", "3_of_3"]
    packages = [package_of_batches(house_of(town_root, house), batches, ORDERS[order]) for house in range(3)]
    town.publish(pack_town(tmp_path / "repo", packages, per_shard=3))
    project.bare(executor, select={"where": "object = 'kettle' AND batch = '3_of_3'"}, cameras=[WRIST])
    assert (exported(project), len(project.catalog()), houses_on_disk(project)) == ([(2, 3)], 36, [2])


def test_h5_files_that_show_only_in_a_download_put_the_choice_right(
    town, project, town_root, tmp_path, executor, monkeypatch
):
    monkeypatch.setattr("molmo_assets.sources.molmobot.prefixes.LEAST_H5_SHARE", 0)  # So that nothing looks unusual.
    packages = [
        package_of_batches(house_of(town_root, n), ["4_of_20", "9_of_20"], ORDERS["batch by batch"]) for n in (0, 1)
    ]
    town.publish(pack_town(tmp_path / "repo", packages))
    project.bare(executor, select={"where": "traj = 0 AND (house = 'house_0' OR batch = '9_of_20')"}, cameras=[WRIST])
    assert exported(project) == [(0, 0), (0, 0), (1, 0)]


@pytest.mark.parametrize("sound_answers", [0, 1])
def test_a_head_that_is_damaged_on_the_way_costs_no_episode(town, project, executor, sound_answers):
    town.fail(None, times=sound_answers)
    town.fail("garble_inside")
    project.bare(executor, source={"max_shards": 1}, select={"where": "house = 'house_0'"})
    assert exported(project) == [(0, traj) for traj in VALID]
    assert [(row["house"], row["reason"]) for row in project.catalog() if row["reason"]] == [("house_0", "frame_count")]


@pytest.mark.parametrize("select", [{"where": "house = 'house_0'"}, {"where": "house = 'house_0'", "episodes": 3}])
def test_a_download_corrects_what_scouting_got_altered(town, project, executor, monkeypatch, select):
    def read_altered(remote, package, folder, **options):
        prefix = read_prefix(remote, package, folder, **options)
        with h5py.File(folder / "recordings" / prefix.files[0], "r+") as file:
            del file["traj_1/actions"]
        return prefix

    monkeypatch.setattr("molmo_assets.sources.molmobot.repo.read_prefix", read_altered)
    project.bare(executor, source={"max_shards": 1}, select=select)
    assert exported(project) == [(0, traj) for traj in VALID]
    assert project.status()["state"] == "up to date"


def test_a_head_that_is_altered_while_it_waits_is_not_used(town, town_root, project, executor, monkeypatch):
    def keep_altered(job, *arguments):
        keep_prefix(job, *arguments)
        (head,) = job.paths.prefixes().glob("*/*/*/*")
        decay(head)

    def first_verdict_stands(*_):
        return []

    monkeypatch.setattr("molmo_assets.pipeline.selecting.scouting.keep_prefix", keep_altered)
    monkeypatch.setattr("molmo_assets.pipeline.validating.fetch_once_more", first_verdict_stands)
    project.bare(executor, source={"max_shards": 1}, select={"where": "house = 'house_0'"})
    assert truth.checksums(next(project.home.glob("raw/*/*/*/house_0"))) == truth.checksums(house_of(town_root, 0))


def test_a_head_that_is_damaged_anew_each_time_is_named_and_not_judged(town, project, executor):
    keys = {"source": {"max_shards": 1}, "select": {"where": "house = 'house_0'"}}
    town.fail("garble_inside", times=99)
    with pytest.raises(MolmoAssetsError, match=r"house_0\.tar\.zst .* in another way each time; check any proxy"):
        project.bare(executor, **keys)
    town.faults.clear()
    project.bare(executor, **keys)
    assert exported(project) == [(0, traj) for traj in VALID]


def test_faults_while_scouting_are_survived_or_named(town, project, executor):
    for fault in ("garble", "drop", (503, {}), "expire"):
        town.fail(fault)
    town.fail((418, {}), where="00001.tar?", times=20)
    with pytest.raises(MolmoAssetsError, match=r"00001\.tar: the server answered 418"):
        project.bare(executor, source=TWO_SHARDS, select=KETTLES)
    town.faults.clear()
    project.bare(executor, source=TWO_SHARDS, select=KETTLES)
    assert (exported(project), len(project.catalog())) == ([(2, 3)], 16)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"cameras": ["wrist_camera_zed"]}, f"Did you mean '{WRIST}'"),
        ({"validate": {"visibility": [WRIST, "pickup_object"]}}, "Did you mean 'pickup_obj'"),
    ],
)
@pytest.mark.parametrize("select", [{"where": "success"}, {"episodes": 3}])
def test_a_misspelt_name_is_an_error_and_not_an_empty_export(town, project, executor, keys, hint, select):
    with pytest.raises(UsageError, match=hint):
        project.bare(executor, source={"max_shards": 1}, select=select, **keys)
    assert houses_on_disk(project) == []


def test_a_folder_is_filtered_in_place(project, town_root, executor):
    project.bare(
        executor, source={"folder": str(town_root / "houses")}, select=KETTLES, keep_raw=False, disk_budget="1kB"
    )
    assert exported(project) == [(house, 3) for house in WITH_A_KETTLE]
    assert len(list(town_root.glob("houses/*/*/*/*/*.h5"))) == HOUSES


def test_commercial_ordinals_run_through_the_tar_order_and_skip_what_the_shipped_mask_rejects(
    town, project, town_root, tmp_path, executor
):
    masked = shutil.copytree(house_of(town_root, 0), tmp_path / "house_0")
    with h5py.File(next(masked.glob("*.h5")), "r+") as file:
        file["valid_traj_mask"] = np.array([False, True, True, True])
    # Batch 9 comes first in the tar, and so has the ordinals 0 to 2.
    first = package_of_batches(masked, ["10_of_20", "9_of_20"], lambda batch, is_video: (is_video, batch[0] != "9"))
    repo = pack_town(tmp_path / "repo", [first, *(house_package(house_of(town_root, n)) for n in (1, 2, 3))])
    write_commercial(repo, {(0, 0): "0,1,5", (0, 1): "*", (0, 2): "", (1, 3): "*"})
    town.publish(repo)
    project.bare(executor, "all", source={"max_shards": 1}, exports=[])  # Our own masks must not shift the count.
    town.requests.clear()
    project.bare(executor, select={"commercial_only": True})
    assert exported(project) == [(0, 1), (0, 3), (1, 0), (1, 1), (1, 3)]
    chosen = project.query(
        f"SELECT batch, traj FROM episodes WHERE house = 'house_0' AND episode_id IN {ids_in(project)} ORDER BY traj"
    )
    assert chosen == [{"batch": "9_of_20", "traj": 1}, {"batch": "10_of_20", "traj": 3}]
    assert not any(request.is_for_shard_bytes for request in town.requests)


def ids_in(project):
    return tuple({sample["key"][:16] for sample in truth.read_cosmos(project.export())})


def test_commercial_only_without_a_sound_list_is_refused(town, project, town_root, tmp_path):
    assert (
        "there is no allenai/molmobot-data/commercial_episodes.parquet"
        in project.run(select={"commercial_only": True}, status=2)["error"]
    )
    write_commercial(repo := shutil.copytree(town_root / "repo", tmp_path / "repo"), {(0, 0): "0-3"})
    town.publish(repo)
    assert "the row of house_0.tar.zst has '0-3'" in project.run(select={"commercial_only": True}, status=1)["error"]


def test_a_mask_by_another_tool_does_not_shift_commercial_ordinals(town, town_root, project, executor, tmp_path):
    repo = pack_town(tmp_path / "repo", [house_package(house_of(town_root, 0))])
    write_commercial(repo, {(0, 0): "0"})
    town.publish(repo)
    house = shutil.copytree(house_of(town_root, 0), project.home / "raw" / FRANKA / "part0/train/house_0")
    with h5py.File(next(house.glob("*.h5")), "r+") as file:
        file.pop("valid_traj_mask", None)
        file["valid_traj_mask"] = [False, True, False, True]
    project.bare(executor, "all", exports=[])
    project.bare(executor, select={"commercial_only": True})
    assert exported(project) == [(0, 0)]


def test_h5_files_that_any_recipes_download_brings_to_light_are_chosen_from(
    town, town_root, project, executor, tmp_path
):
    house = shutil.copytree(house_of(town_root, 0), tmp_path / "house_0")
    next(house.glob("*filler*")).write_bytes(random.Random(0).randbytes(3 * next(house.glob("*.h5")).stat().st_size))
    town.publish(
        pack_town(tmp_path / "repo", [package_of_batches(house, ["4_of_20", "9_of_20"], lambda *place: place)])
    )
    keys = {"select": {"where": "batch = '9_of_20'"}, "validate": {"video": "structure"}}
    project.bare(executor, **keys)
    project.bare(executor, "all", exports=[], validate=keys["validate"])
    project.bare(executor, **keys)
    assert exported(project) == [(0, traj) for traj in VALID]


def test_the_trainers_folder_loses_what_is_no_longer_chosen(town, project, executor):
    def houses(**keys):
        project.bare(executor, exports=[], validate={"video": "structure"}, **{"source": {"max_shards": 2}} | keys)
        return sorted(path.name for path in project.home.glob("trainer/mugs/*/*/*/house_*"))

    assert houses(select={"where": "success"}) == ["house_0", "house_1", "house_2", "house_3"]
    assert houses(select={"where": "house <> 'house_0'"}, source={"max_shards": 1}) == ["house_1"]
    assert houses(select={"where": "success"}, keep_raw=False) == []


def test_the_plan_for_a_changed_filter_is_what_the_run_does(town, project, executor):
    keys = {"source": {"max_shards": 2}, "keep_raw": False, "validate": {"video": "structure"}}
    project.bare(executor, select={"where": "success"}, **keys)
    town.shard_bytes_since_last_asked()
    outlook = project.plan(**(keys := keys | {"select": {"where": "success AND house <> 'house_3'"}}))
    assert outlook["work"]["cosmos_shards"] == project.bare(executor, **keys)["cosmos_shards"] == 1
    assert outlook["bytes_to_fetch"] == town.shard_bytes_since_last_asked() > 0


@pytest.mark.parametrize(
    ("where", "cause"),
    [("object = 'mug' success", "syntax error"), ("current_date > '2020-01-01'", "changes between runs")],
)
def test_a_filter_that_would_not_mean_what_it_says_is_refused(project, where, cause):
    assert cause in project.run(select={"where": where}, status=2)["error"]
