"""Which recipes Dagster can load, and how the others show."""

import re
from collections.abc import Mapping

import dagster as dg
from dagster._utils.schedules import is_valid_cron_string

from molmo_assets.core.errors import UsageError
from molmo_assets.defs.checks import record_check
from molmo_assets.io.home import Home
from molmo_assets.pipeline.support import require_support
from molmo_assets.recipe.registry import Registered, current_recipes
from molmo_assets.recipe.settings import Recipe
from molmo_assets.viewer.markdown import as_text

_BROKEN = "broken_recipes"


def require_usable(recipe: Recipe) -> None:
    require_support(recipe)
    if recipe.schedule is not None and not is_valid_cron_string(recipe.schedule):
        raise UsageError(
            f"{recipe.label}: schedule: '{recipe.schedule[:60]}' is not a cron line. "
            'Write minute, hour, day, month and weekday, as in "0 2 * * *".'
        )


def usable_recipes(home: Home) -> Registered:
    found = current_recipes(home)
    recipes, broken = [], dict(found.broken)
    for recipe in found.recipes:
        try:
            require_usable(recipe)
            recipes.append(recipe)
        except UsageError as error:
            broken[recipe.name] = str(error)
    return Registered(recipes, broken)


def broken_definitions(broken: Mapping[str, str]) -> dg.Definitions:
    """An asset with a failed check for each, so that the graph shows it beside the recipes that work."""
    problems = {dg.AssetKey([_BROKEN, re.sub(r"\W", "_", name, flags=re.ASCII)]): why for name, why in broken.items()}

    def asset_for(key: dg.AssetKey) -> dg.AssetsDefinition:
        check = dg.AssetCheckSpec("readable", asset=key, description="The recipe can be used. If not, correct it.")

        @dg.asset(key=key, description=as_text(problems[key]), group_name=_BROKEN, check_specs=[check])
        def broken_recipe() -> tuple[None, dg.AssetCheckResult]:
            raise dg.Failure(problems[key], allow_retries=False)

        return broken_recipe

    @dg.sensor(name=_BROKEN, default_status=dg.DefaultSensorStatus.RUNNING, description="Fails while one is broken.")
    def complain(context: dg.SensorEvaluationContext) -> None:
        for key, problem in problems.items():
            record_check(context.instance, dg.AssetCheckKey(key, "readable"), problem)
        raise UsageError("\n".join(problems.values()))

    return dg.Definitions(assets=list(map(asset_for, problems)), sensors=[complain] if problems else [])
