"""Refuses, before any work, a recipe that could not be followed to the letter."""

from collections.abc import Iterator

from molmo_assets.compute.cluster import compute_problems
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
    yield from compute_problems(recipe.compute)
    if recipe.source.format == "radym":
        yield from _problems_with_radym(recipe)
    places: dict[str, int] = {}
    for index, export in enumerate(recipe.exports):
        try:
            load_format(export)
        except UsageError as error:
            yield f"exports[{index}].{error}"
        if export.to and (other := places.setdefault(export.to.rstrip("/"), index)) != index:
            yield f"exports[{index}].to: exports[{other}] goes there too. Give each a place of its own."


def _problems_with_radym(recipe: Recipe) -> Iterator[str]:
    if recipe.source.repo:
        yield "source.format: a Radym collection is read from a `folder`, not from a repo."
    if recipe.validation.visibility:
        yield "validate.visibility: Radym clips do not record what a camera sees. Remove the key."
    for index, export in enumerate(recipe.exports):
        if export.format == "lerobot":
            yield f"exports[{index}].format: lerobot needs actions, and Radym clips have none. Use another format."
        for key in sorted(export.changed().keys() & {"action", "state", "horizon"}):
            yield f"exports[{index}].{key}: Radym clips have no actions or states. Remove the key."
        if export.format == "webdataset" and export.latents and export.depth:
            yield f"exports[{index}].depth: depth latents assume MolmoBot's depth range. Remove `depth` or `latents`."
