"""A quota's shards share one Dagster run, and Dagster shows each all the same."""

import dagster as dg

from molmo_assets.defs.instance import open_instance
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from tests.support.ticks import Daemon
from tests.support.town import exported
from tests.support.village import QUICK

QUOTA = QUICK | {"select": {"episodes": 3, "per_house": 1}}
SHARDS = {f"{FRANKA}/train/0000{number}" for number in range(3)}


def test_a_sensor_asks_for_one_run_which_records_and_checks_every_partition(village, project):
    village(train=[[0], [1], [2]])
    with open_instance(Home(project.home)) as instance:
        daemon = Daemon(project.recipe(**QUOTA), project.home, instance)
        turns = [daemon.turn(name) for name in ("mugs_hub_sensor",) * 3 + ("mugs_refresh",)]
        assert (turns, len(exported(project))) == ([["mugs_selection"], ["mugs_all_chosen"], [], ["mugs_publish"]], 3)
        assert not any("dagster/partition" in run.tags for run in instance.get_runs())
        for stage in ("manifest", "scouted", "downloaded", "validation_mask", "trajectory_index", "cosmos_shards"):
            assert instance.get_materialized_partitions(dg.AssetKey(["mugs", stage])) == SHARDS
        key = dg.AssetCheckKey(dg.AssetKey(["mugs", "validation_mask"]), "invalid_share")
        checked = instance.event_log_storage.get_asset_check_execution_history(key, limit=9)
        assert {(each.evaluation.partition, each.evaluation.passed) for each in checked} == {(s, True) for s in SHARDS}
        assert Daemon(project.recipe(**QUOTA), project.home, instance).stale() == set()
        edited = project.recipe(exports=[{"format": "cosmos", "frame_stride": 2}], **QUOTA)
        assert Daemon(edited, project.home, instance).stale() == {"cosmos_shards", "cosmos"}


def test_a_shard_that_fails_gets_a_run_that_says_why_and_is_not_tried_twice(town, village, project):
    village(train=[[0], [1], [2]])
    assert project.run(keep_raw=False, **QUOTA)["work"]["cosmos_shards"] == 3
    assert not any("dagster/partition" in run.tags for run in project.instance.get_runs())
    town.fail((418, {}), where="train_shards/00001.tar")
    keys = QUOTA | {"keep_raw": False, "exports": [{"format": "cosmos", "frame_stride": 2}]}
    (failure,) = project.run(status=1, **keys)["failures"]
    assert (failure["shard"], failure["stage"], "418" in failure["error"]) == (sorted(SHARDS)[1], "downloaded", True)
    (failed,) = project.instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]))
    assert failed.tags["dagster/partition"] == failure["shard"]
    assert project.run(**keys)["work"]["cosmos_shards"] == 1
