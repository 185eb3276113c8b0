"""Our assets and catalog among a user's own, as the manual shows them."""

import dagster as dg
import numpy as np
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from molmo_assets import MolmoAssetsError, RecipeComponent, build_definitions, open_catalog
from tests.support.manual import blocks
from tests.support.truth import STORED


@pytest.fixture
def pick(project, house, executor, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.home = project.folder / "molmo-home"
    keys = {"source": {"folder": str(house)}, "exports": ["lerobot"]}
    project.bare(executor, "pick", **keys)
    return keys


def test_a_notebook_gets_tables_and_episodes(pick, project, house, capsys):
    exec(blocks("docs/python.md", "python")[1])
    assert "(56, 8)" in capsys.readouterr().out
    catalog = open_catalog(project.home, "pick")
    assert catalog.query("SELECT valid FROM episodes ORDER BY 1").to_pydict() == {"valid": [False, True]}
    (episode,) = catalog.episodes()
    np.testing.assert_array_equal(episode.actions["joint_pos"].values, STORED[5].actions(house))
    assert list(catalog.episodes("steps > 58")) == []
    with pytest.raises(MolmoAssetsError, match="Table episodes has"):
        catalog.query("SELECT stepz FROM episodes")
    with pytest.raises(MolmoAssetsError, match="Did you mean 'pick'"):
        open_catalog(project.home, "pik")


def test_a_downstream_asset_takes_typed_inputs_and_keeps_its_own_resources(pick, project, capsys):
    def materialize(*keys):
        exec(blocks("docs/downstream.md", "python")[0], names := {})
        definitions = dg.Definitions.merge(names["defs"], dg.Definitions(resources={"hub": "theirs", "executor": 1}))
        dg.Definitions.validate_loadable(definitions)
        return dg.materialize(definitions.assets, selection=keys, resources=definitions.resources, raise_on_error=False)

    assert materialize("pick/catalog", "pick/lerobot", "policy").success
    assert materialize("policy").success
    assert capsys.readouterr().out.count(f"{project.export('lerobot', 'pick')} True 2") == 2
    project.recipe("pick", **pick | {"exports": [{"format": "lerobot", "frame_stride": 2}]})
    assert "out of date" in materialize("policy").get_step_failure_events()[0].step_failure_data.error.to_string()


def test_a_recipe_loads_as_a_component(pick, project):
    attributes = {"recipe": "../pick.yaml", "home": str(project.home), "resource_prefix": "molmo_"}
    with create_defs_folder_sandbox() as sandbox:
        folder = sandbox.scaffold_component(
            RecipeComponent, defs_yaml_contents={"type": "molmo_assets.RecipeComponent", "attributes": attributes}
        )
        (project.folder / "pick.yaml").rename(folder.parent / "pick.yaml")
        with sandbox.load_component_and_build_defs(folder) as (_, definitions):
            assert set(definitions.resources) == {"molmo_hub", "molmo_executor"}
            assert dg.materialize(
                definitions.assets, selection=["pick/lerobot"], resources=definitions.resources
            ).success
    with pytest.raises(MolmoAssetsError, match="resource_prefix"):
        build_definitions(home=project.home, resource_prefix="my-")
