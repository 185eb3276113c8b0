"""The one factory that turns recipes into Dagster definitions."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import dagster as dg

from molmo_assets.core.errors import UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.defs.assets import RecipeAssets
from molmo_assets.defs.automation import RecipeAutomation
from molmo_assets.defs.naming import USUAL_KEYS, ResourceKeys
from molmo_assets.defs.recipes import broken_definitions, require_usable, usable_recipes
from molmo_assets.defs.resources import HubResource, resources
from molmo_assets.defs.runner import catch_up
from molmo_assets.engine.pins import Pins
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Recipe

_log = logging.getLogger("molmo_assets")


def build_definitions(
    recipes: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None = None,
    *,
    home: str | os.PathLike[str] | None = None,
    resource_prefix: str = "",
) -> dg.Definitions:
    """The assets, sensors and schedules of the given recipe files, or of all those in the home's `recipes/` folder.

    Merge the result into your own with `dagster.Definitions.merge`. It uses the resource keys `hub`
    and `executor`, after `resource_prefix`. A recipe file that you name must be valid; a broken one in the
    home is skipped.
    """
    located, keys = Home.locate(home), ResourceKeys(*(resource_prefix + key for key in USUAL_KEYS))
    if not keys.hub.isidentifier():
        raise UsageError(
            f"resource_prefix: '{resource_prefix}' cannot start a name. Use letters, digits and '_', as in molmo_."
        )
    if recipes is None:
        usable = usable_recipes(located)
        for problem in usable.problems:
            _log.warning("A recipe is skipped. %s", problem)
        return definitions_for(located, usable.recipes, HubResource(home=str(located.root)), keys)
    paths = [recipes] if isinstance(recipes, str | os.PathLike) else recipes
    parsed = [read_recipe(Path(path)) for path in paths]
    for recipe in parsed:
        require_usable(recipe)
    return definitions_for(located, parsed, HubResource(home=str(located.root)), keys)


def definitions_for(
    home: Home, recipes: Sequence[Recipe], hub: HubResource, keys: ResourceKeys = USUAL_KEYS
) -> dg.Definitions:
    builders = (RecipeAssets(home, recipe, Progress(), Pins(), keys, catch_up) for recipe in recipes)
    assets = [asset for builder in builders for asset in builder.build()]
    automation = (RecipeAutomation(home, recipe, keys).build() for recipe in recipes)
    return dg.Definitions.merge(
        dg.Definitions(assets=assets), dg.Definitions(resources=resources(hub, keys)), *automation
    )


def standalone_definitions(home: Home, first_recipe: Path, hub: HubResource) -> dg.Definitions:
    """For a code location of our own. It shows `first_recipe` while the home has none."""
    usable = usable_recipes(home)
    if usable.broken and not usable.recipes:
        raise UsageError("\n".join(usable.problems))
    return dg.Definitions.merge(
        definitions_for(home, usable.recipes or [read_recipe(first_recipe)], hub),
        broken_definitions(usable.broken),
        # A process for each step would cost far more than most steps do.
        dg.Definitions(executor=dg.in_process_executor),
    )
