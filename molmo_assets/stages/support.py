"""Refuses, before any work, a recipe that could not be followed to the letter."""

from collections.abc import Iterator

from molmo_assets.errors import UsageError
from molmo_assets.formats.registry import load_format
from molmo_assets.recipe.settings import Recipe


def require_support(recipe: Recipe) -> None:
    if problems := list(_problems(recipe)):
        raise UsageError("\n".join(f"{recipe.label}: {problem}" for problem in problems))


def _problems(recipe: Recipe) -> Iterator[str]:
    if recipe.select.where is not None:
        from molmo_assets.catalog.sql import Filter

        try:
            Filter(recipe.select.where)
        except UsageError as error:
            yield str(error)
    if recipe.select.commercial_only and recipe.source.folder:
        yield "select.commercial_only: the list of commercial episodes is in the repo. Use `source.repo`."
    for index, export in enumerate(recipe.exports):
        try:
            load_format(export)
        except UsageError as error:
            yield f"exports[{index}].{error}"
