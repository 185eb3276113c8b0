"""The one factory that turns recipes into Dagster definitions."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import dagster as dg
from dagster._utils.schedules import is_valid_cron_string

from molmo_assets.core.errors import UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.defs.assets import RecipeAssets
from molmo_assets.defs.automation import RecipeAutomation
from molmo_assets.defs.naming import USUAL_KEYS, ResourceKeys
from molmo_assets.defs.resources import DecodeExecutor, HubResource
from molmo_assets.engine.pins import Pins
from molmo_assets.io.home import Home
from molmo_assets.pipeline.support import require_support
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import registered_recipes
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
        return definitions_for(located, usable_recipes(located), HubResource(home=str(located.root)), keys)
    paths = [recipes] if isinstance(recipes, str | os.PathLike) else recipes
    parsed = [read_recipe(Path(path)) for path in paths]
    for recipe in parsed:
        require_usable(recipe)
    return definitions_for(located, parsed, HubResource(home=str(located.root)), keys)


def require_usable(recipe: Recipe) -> None:
    require_support(recipe)
    if recipe.schedule is not None and not is_valid_cron_string(recipe.schedule):
        raise UsageError(
            f"{recipe.label}: schedule: '{recipe.schedule[:60]}' is not a cron line. "
            'Write minute, hour, day, month and weekday, as in "0 2 * * *".'
        )


def usable_recipes(home: Home) -> list[Recipe]:
    registered = registered_recipes(home)
    recipes, problems = [], list(registered.problems)
    for recipe in registered.recipes:
        try:
            require_usable(recipe)
            recipes.append(recipe)
        except UsageError as error:
            problems.append(str(error))
    for problem in problems:
        _log.warning("A recipe is skipped. %s", problem)
    return recipes


def definitions_for(
    home: Home, recipes: Sequence[Recipe], hub: HubResource, keys: ResourceKeys = USUAL_KEYS
) -> dg.Definitions:
    assets = [asset for recipe in recipes for asset in RecipeAssets(home, recipe, Progress(), Pins(), keys).build()]
    automation = (RecipeAutomation(home, recipe, keys).build() for recipe in recipes)
    return dg.Definitions.merge(
        dg.Definitions(assets=assets), dg.Definitions(resources=resources(hub, keys)), *automation
    )


def standalone_definitions(home: Home, recipes: Sequence[Recipe], hub: HubResource) -> dg.Definitions:
    """For a code location of our own. A process for each step would cost far more than most steps do."""
    return dg.Definitions.merge(definitions_for(home, recipes, hub), dg.Definitions(executor=dg.in_process_executor))


def resources(hub: HubResource, keys: ResourceKeys = USUAL_KEYS) -> dict[str, object]:
    return dict(zip(keys, _lasting(hub), strict=True))


@cache
def _lasting(hub: HubResource) -> tuple[HubResource, DecodeExecutor]:
    """Definitions merge only if their resources are the very same objects."""
    return hub, DecodeExecutor()
