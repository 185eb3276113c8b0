"""Refuses, before any work, a recipe that could not be followed to the letter."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import create_model

from molmo_assets.catalog.columns import column_fields
from molmo_assets.catalog.tables import EPISODES
from molmo_assets.compute.cluster import compute_problems
from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.core.plugins import BUILT_IN, load_plugin
from molmo_assets.core.user_code import UserCode
from molmo_assets.formats.registry import load_format
from molmo_assets.recipe.episode_list import read_episode_list
from molmo_assets.recipe.settings import Export, Recipe, SourceSettings, options_of
from molmo_assets.sources.base import load_source
from molmo_assets.sources.packages import HELDOUT


def require_support(recipe: Recipe) -> None:
    if problems := list(_problems(recipe)):
        raise UsageError("\n".join(f"{recipe.label}: {problem}" for problem in problems))


def _problems(recipe: Recipe) -> Iterator[str]:
    if recipe.select.commercial_only and recipe.source.folder:
        yield "select.commercial_only: the list of commercial episodes is in the repo. Use `source.repo`."
    if recipe.select.holdout and ("train" not in recipe.source.splits or HELDOUT in recipe.source.splits):
        yield f"select.holdout: it moves episodes from train to {HELDOUT}. `source.splits` needs train, not {HELDOUT}."
    rewords = any(use.use.lower() == "paraphrase" for use in recipe.transforms)
    if rewords and recipe.select.holdout and recipe.select.holdout.by == "instruction":
        yield (
            "select.holdout.by: `paraphrase` could reword an instruction of train into one that is held out. "
            "Hold out by `object` or `object_id`, or remove `paraphrase`."
        )
    yield from compute_problems(recipe.compute)
    uses = {f"transforms[{index}]": use for index, use in enumerate(recipe.transforms)}
    for key, use in (uses | {f"columns.{name}": use for name, use in recipe.columns.items()}).items():
        yield from _refusals(partial(_require_a_function, use.code(recipe.code_folder)), f"{key}: ")
    for name, use in recipe.columns.items():
        if recipe.source.repo and use.use.lower() == "frozen_camera":
            yield (
                f"columns.{name}: it needs pictures, and a repo's columns are computed before any video is fetched. "
                "Use `transforms: [drop_frozen]`, or this column on a `folder`."
            )
    yield from _refusals(partial(_require_a_filter, recipe))
    if recipe.select.from_:
        yield from _refusals(partial(read_episode_list, recipe.select.from_))
    yield from _refusals(partial(_require_a_fitting_source, recipe))
    places: dict[str, int] = {}
    has_own_transforms = any(use.use.lower() not in BUILT_IN["transforms"] for use in recipe.transforms)
    require_a_fit = partial(require_a_fitting_export, recipe.source, may_gain_vectors=has_own_transforms)
    for index, export in enumerate(recipe.exports):
        yield from _refusals(partial(require_a_fit, export), f"exports[{index}].")
        if export.to and (other := places.setdefault(export.to.rstrip("/"), index)) != index:
            yield f"exports[{index}].to: exports[{other}] goes there too. Give each a place of its own."


def _refusals(require: Callable[[], object], prefix: str = "") -> Iterator[str]:
    try:
        require()
    except UsageError as error:
        yield f"{prefix}{error}"


def _require_a_function(code: UserCode) -> None:
    try:
        inspect.signature(code.load()).bind(None, **code.options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{code.reference} cannot be called with an episode and these keys ({error}).") from None
    # A user's own annotations may be loose, and have never been enforced.
    if code.reference in (*BUILT_IN["transforms"].values(), *BUILT_IN["columns"].values()):
        parameters = inspect.signature(function := code.load()).parameters
        fields: dict[str, Any] = {name: parameters[name].annotation for name in code.options}
        options_of(create_model("Options", __config__={"strict": True}, **fields), code.options, function.__name__)


def _require_a_filter(recipe: Recipe) -> None:
    fields = column_fields({name: use.code(recipe.code_folder) for name, use in recipe.columns.items()})
    for key, name in recipe.select.grouping_columns.items():
        _require_a_grouping_column(key, name, [*EPISODES, *fields])
    if recipe.select.where is not None:
        from molmo_assets.catalog.sql import Filter

        Filter(recipe.select.where, fields)


def _require_a_grouping_column(key: str, name: str, fields: list[pa.Field]) -> None:
    from molmo_assets.catalog.sql import AS_IF_CHOSEN

    kinds = {each.name: each.type for each in fields if each.name not in AS_IF_CHOSEN}
    usable = [each for each, kind in kinds.items() if kind in (pa.string(), pa.int64(), pa.bool_())]
    if name in kinds and name not in usable:
        raise UsageError(
            f"{key}: {name} holds {'fractions' if kinds[name] == pa.float64() else 'lists'}, which make no groups. "
            "Use a column of text, whole numbers or booleans; `columns` can compute one."
        )
    if name not in usable:
        raise UsageError(f"{key}: scouting knows no column '{name[:70]}'. {suggest(name, usable)}")


def _require_a_fitting_source(recipe: Recipe) -> None:
    source = load_source(Path(), recipe.source)
    if recipe.source.repo and "repo" not in source.offers:
        raise UsageError(f"source.format: a {source.name} source is read from a `folder`, not from a repo.")
    if recipe.validation.visibility and "visibility" not in source.offers:
        raise UsageError(
            f"validate.visibility: a {source.name} source does not record what a camera sees. Remove the key."
        )


def require_a_fitting_export(source: SourceSettings, export: Export, *, may_gain_vectors: bool = False) -> None:
    """Its error starts with the key at fault. A user's transform may add an action or a state."""
    kind = load_plugin("sources", source.format)
    offers = kind.offers
    for lacking in sorted(load_format(export).needs - offers):
        fitting = " or ".join(name for name in BUILT_IN["formats"] if load_plugin("formats", name).needs <= offers)
        raise UsageError(
            f"format: {export.format} needs {lacking}, and a {source.format} source has none. "
            f"Use {fitting or 'a format of your own'}."
        )
    for key, name in (("action", export.action), ("state", export.state)):
        if name in kind.lacks and not may_gain_vectors:
            raise UsageError(f"{key}: a {source.format} source gives no {name}. Remove the key.")
    for lacking in sorted(kind.lacks & {*export.features, *["depth"] * export.depth}):
        key = "depth" if lacking == "depth" else "features"
        raise UsageError(f"{key}: a {source.format} source gives no {lacking}. Remove it.")
    if not export.private and not (export.to or "").startswith("hf://"):
        raise UsageError("private: it is for `to: hf://datasets/OWNER/NAME`. Remove the key.")
    if export.layout == "action" and "actions" not in offers:
        raise UsageError(f"layout: a {source.format} source has no actions or states. Use another layout.")
    for key in sorted(export.changed().keys() & {"action", "state", "horizon"} if "actions" not in offers else ()):
        raise UsageError(f"{key}: a {source.format} source has no actions or states. Remove the key.")
    if export.format == "webdataset" and export.latents and export.depth and "depth latents" not in offers:
        raise UsageError("depth: depth latents assume MolmoBot's depth range. Remove `depth` or `latents`.")
