"""Each asset check passes on sound data, and fails on the fault that it is there for."""

import dagster as dg
import h5py
import pytest

from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.inspecting import audits
from molmo_assets.recipe.reading import read_recipe
from tests.support.ticks import Daemon
from tests.support.truth import STORED

ONE_SHARD = {"source": {"max_shards": 1}, "validate": {"video": "structure"}}


def outcomes(results):
    return {each.check_name: each.passed for result in results for each in result.get_asset_check_evaluations()}


def test_all_checks_pass_and_the_materializations_show_small_tables_and_pictures(hub, project):
    with dg.instance_for_test() as instance:
        daemon = Daemon(project.recipe(**ONE_SHARD), project.home, instance)
        results = [*daemon.launch(daemon.tick("mugs_hub_sensor")[0]), *daemon.launch(daemon.tick("mugs_refresh")[0])]
        events = instance.get_latest_materialization_events(instance.all_asset_keys())
    names = ("package_count", "invalid_share", "index_matches_masks", "train_val_overlap", "keeps_episodes", "verify")
    assert outcomes(results) == dict.fromkeys([*names, "up_to_date"], True)
    done = {key.path[1]: event.asset_materialization for key, event in events.items()}
    assert len(done) == 8
    assert all(each.tags["dagster/data_version"] and each.tags["dagster/code_version"] for each in done.values())
    assert all(
        spec.description and spec.kinds and spec.group_name == "mugs"
        for spec in daemon.definitions.resolve_all_asset_specs()
    )
    verdicts, catalog = done["validation_mask"].metadata, done["catalog"].metadata
    assert "| frame\\_count | 1 |" in verdicts["reasons"].value
    assert verdicts["contact_sheet"].value.count("data:image/webp") == 4
    assert "Pick up the tomato" in verdicts["contact_sheet"].value
    assert "| 120 to 129 | 1 |" in verdicts["lengths"].value
    assert [column.name for column in catalog["dagster/column_schema"].value.columns] == list(project.catalog()[0])
    assert project.catalog()[0]["episode_id"] in catalog["preview"].value
    assert "| gripper\\_0 | 0 | 0 |" in done["cosmos"].metadata["action_ranges"].value
    assert sum(len(dg.serialize_value(each)) for each in done.values()) < 50_000


def test_too_many_invalid_episodes_block_what_follows(hub, project):
    with dg.instance_for_test() as instance:
        daemon = Daemon(
            project.recipe(source={"max_shards": 1}, validate={"max_invalid": 0.1, "video": "structure"}),
            project.home,
            instance,
        )
        (result,) = daemon.launch(daemon.tick("mugs_hub_sensor")[0])
        assert "blocked" in daemon.failure_of("mugs_hub_sensor")
    assert outcomes([result]) == {"package_count": True, "invalid_share": False}
    assert [each.asset_key.path[1] for each in result.get_asset_materialization_events()][-1] == "validation_mask"
    assert not project.export().exists()


@pytest.fixture
def job(hub, project, executor):
    project.bare(executor, exports=[], **ONE_SHARD)
    return Job.load(Home.locate(project.home), read_recipe(project.folder / "mugs.yaml"))


def test_a_package_that_was_not_unpacked_is_named(job):
    for receipt in job.store.state.glob("packages/**/*.json"):
        if "house_7" in receipt.read_text():
            receipt.unlink()
    assert audits.packages_against_manifest(job, job.shards[0]) == [
        "part0/house_7.tar.zst is in the manifest, but was not unpacked."
    ]


def test_a_mask_that_differs_from_the_index_is_named(job):
    with h5py.File(STORED[5].h5(job.store.raw), "r+") as file:
        file["valid_traj_mask"][0] = True
    assert audits.index_against_masks(job, job.shards[0]) == [
        f"{STORED[5].h5(job.store.raw)}: its mask does not pass just traj_1."
    ]
