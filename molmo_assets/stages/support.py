"""Refuses, before any work, a recipe that this version would not follow to the letter."""

from molmo_assets.errors import UsageError
from molmo_assets.formats.registry import load_format
from molmo_assets.recipe.settings import Recipe


def require_support(recipe: Recipe) -> None:
    asked = {
        "source.format": recipe.source.format != "molmobot",
        "select.where": recipe.select.where is not None,
        "select.episodes": recipe.select.episodes is not None,
        "select.commercial_only": recipe.select.commercial_only,
        "keep_raw": not recipe.keep_raw,
        "disk_budget": recipe.disk_budget is not None,
        "schedule": recipe.schedule is not None,
        "compute.executor": recipe.compute.executor != "local",
        "compute.address": recipe.compute.address is not None,
        "compute.decoder": recipe.compute.decoder == "nvdec",
    }
    problems = [f"{key}: this version cannot do that yet. Remove the key." for key, given in asked.items() if given]
    for index, export in enumerate(recipe.exports):
        try:
            load_format(export)
        except UsageError as error:
            problems.append(f"exports[{index}].{error}")
    if problems:
        raise UsageError("\n".join(f"{recipe.label}: {problem}" for problem in problems))
