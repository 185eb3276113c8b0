import runpy
from pathlib import Path

import dagster as dg
import pytest

from molmo_assets import MolmoAssetsError, build_definitions
from molmo_assets.core.errors import UsageError
from molmo_assets.defs.definitions import standalone_definitions
from molmo_assets.defs.resources import HubResource
from molmo_assets.demo.sample import FRANKA
from molmo_assets.demo.source import DEMO_RECIPE
from molmo_assets.io.home import Home

ROOT = Path(__file__).parents[2]


def graph(definitions):
    return {
        spec.key.to_user_string(): ([dep.asset_key.path[-1] for dep in spec.deps], spec.partitions_def is not None)
        for spec in definitions.resolve_all_asset_specs()
    }


def materialize(definitions, instance, *names, shard=None):
    selection = [dg.AssetKey(["mugs", name]) for name in names]
    return dg.materialize(
        definitions.assets,
        selection=selection,
        instance=instance,
        resources=definitions.resources,
        partition_key=shard,
        raise_on_error=False,
    )


def test_the_asset_graph(project):
    recipe = project.recipe(exports=[{"name": "clips", "format": "cosmos"}])
    assert graph(build_definitions([recipe], home=project.home)) == {
        "mugs/hub_snapshot": ([], False),
        "mugs/manifest": (["hub_snapshot"], True),
        "mugs/downloaded": (["manifest"], True),
        "mugs/validation_mask": (["downloaded"], True),
        "mugs/trajectory_index": (["validation_mask"], True),
        "mugs/catalog": (["trajectory_index"], False),
        "mugs/clips_shards": (["trajectory_index"], True),
        "mugs/clips": (["clips_shards"], False),
    }
    assert not project.home.exists()


def test_each_materialization_carries_counts_bytes_and_seconds(hub, project):
    project.stores_runs = True
    project.run(source={"max_shards": 1})
    with dg.DagsterInstance.from_config(str(project.home / "dagster")) as instance:
        assert instance.get_dynamic_partitions("mugs_shards") == [f"{FRANKA}/train/00000"]
        events = instance.get_latest_materialization_events(instance.all_asset_keys())
    recorded = {key.path[1]: event.asset_materialization.metadata for key, event in events.items()}
    assert len(recorded) == 8
    assert all(each["bytes"].value > 0 and each["seconds"].value > 0 for each in recorded.values())
    assert recorded["downloaded"]["bytes_fetched"].value == hub.traffic["shard_bytes"]
    assert recorded["validation_mask"]["valid"].value == 4
    assert recorded["validation_mask"]["reasons"].value.endswith("| frame\\_count | 1 |")
    assert recorded["cosmos"]["samples"].value == 20
    assert {each["browse"].value.removeprefix("http://127.0.0.1:3001/?") for each in recorded.values()} == {
        "recipe=mugs",
        f"recipe=mugs&shard={FRANKA}%2Ftrain%2F00000",
        "export=mugs%2Fcosmos",
    }


def test_an_asset_materialized_out_of_order_says_what_it_needs(hub, project):
    definitions, shard = build_definitions(project.recipe(), home=project.home), f"{FRANKA}/train/00001"
    with dg.instance_for_test() as instance:
        early = materialize(definitions, instance, "catalog")
        assert (
            "Materialize mugs/hub_snapshot first" in early.get_step_failure_events()[0].step_failure_data.error.message
        )
        assert materialize(definitions, instance, "hub_snapshot").success
        early = materialize(definitions, instance, "manifest", "validation_mask", shard=shard)
        assert "is missing or out of date" in early.get_step_failure_events()[0].step_failure_data.error.message


def test_a_broken_recipe_does_not_take_the_others_down(project, caplog):
    project.home.joinpath("recipes").mkdir(parents=True)
    for name in ("good", "also-good"):
        project.recipe(name).rename(project.home / "recipes" / f"{name}.yaml")
    (project.home / "recipes/bad.yaml").write_text("name: bad")
    definitions = build_definitions(home=project.home)
    dg.Definitions.validate_loadable(definitions)
    assert {key.split("/")[0] for key in graph(definitions)} == {"good", "also-good"}
    assert "bad.yaml" in caplog.text
    with pytest.raises(MolmoAssetsError, match=r"bad\.yaml"):
        build_definitions([project.home / "recipes/bad.yaml"])


def test_dagster_dev_finds_the_demo_in_a_fresh_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("MOLMO_ASSETS_HOME", str(tmp_path))
    definitions = runpy.run_path(str(ROOT / "definitions.py"))["defs"]
    dg.Definitions.validate_loadable(definitions)
    assert "demo/cosmos" in graph(definitions)


def test_a_broken_recipe_is_an_asset_that_fails_with_its_line(project):
    (project.home / "recipes").mkdir(parents=True)
    (project.home / "recipes/typo.yaml").write_text("name: typo\nsource: [")
    with pytest.raises(UsageError, match=r"typo.yaml.*line 2"):
        standalone_definitions(Home(project.home), DEMO_RECIPE, HubResource(home=str(project.home)))
    project.recipe().rename(project.home / "recipes/mugs.yaml")
    definitions = standalone_definitions(Home(project.home), DEMO_RECIPE, HubResource(home=str(project.home)))
    result = dg.materialize([definitions.resolve_assets_def(["broken_recipes", "typo"])], raise_on_error=False)
    assert "line 2" in result.get_step_failure_events()[0].step_failure_data.user_failure_data.description
