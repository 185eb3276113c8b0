"""From looking to doing: the filter, or a list of episodes, as a recipe, and what that would cost."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from molmo_assets.browser.filters import Clause, Parameters, all_of
from molmo_assets.browser.index import Place
from molmo_assets.browser.scopes import Scope
from molmo_assets.catalog.sql import AS_IF_CHOSEN
from molmo_assets.core.errors import UsageError
from molmo_assets.engine.job import Job
from molmo_assets.io.files import replacing
from molmo_assets.io.home import Home
from molmo_assets.pipeline.inspecting.dry_run import dry_run
from molmo_assets.pipeline.support import require_support
from molmo_assets.recipe.episode_list import read_episode_list
from molmo_assets.recipe.registry import registered_recipes
from molmo_assets.recipe.settings import Export, Recipe, identifier

_LIST_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_NAME = "chosen"
_OUTCOMES = (*AS_IF_CHOSEN, "export_split")
"""Columns that follow from a recipe's run, and so cannot steer it."""
_INHERITED = ("seed", "holdout", "commercial_only")
"""Of the base's `select`. With another seed, it would train on the values that the base holds out."""


class _Dumper(yaml.SafeDumper):
    """Writes a list of plain values on one line, as people do."""

    def represent_sequence(
        self, tag: str, sequence: Iterable[Any], flow_style: bool | None = None
    ) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(each, dict) for each in sequence))


@dataclass(frozen=True)
class Draft:
    """It takes all but its name and its choice from `base`, so it shares that recipe's downloads and verdicts."""

    base: Job
    keys: dict[str, Any]
    notes: list[str]

    @property
    def text(self) -> str:
        return yaml.dump(self.keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)

    def cost(self) -> dict[str, Any]:
        """What `plan` says, as of the base's snapshot: it asks the hub nothing."""
        require_support(recipe := Recipe.model_validate(yaml.safe_load(self.text)))
        configs = recipe.source.chosen_configs
        listed = tuple(shard for shard in self.base.listed if not configs or shard.config in configs)
        outlook = dry_run(replace(self.base, recipe=recipe, listed=listed))
        return outlook | {"shards": sum(bool(each["stages"]) for each in outlook["shards"])}


def draft_of(home: Home, scope: Scope, parameters: Parameters, episodes: int | None, listed: Path | None) -> Draft:
    clauses = scope.index.clauses(parameters)
    base, notes = _base(scope, clauses, listed)
    keys = base.recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    choice = {key: value for key, value in keys.get("select", {}).items() if key in _INHERITED}
    if listed:
        if choice.pop("commercial_only", None):
            notes.append("A list is taken as it is: `commercial_only` does not apply to it.")
        choice = {"from": str(listed)} | choice
    else:
        if _mentions(clauses, AS_IF_CHOSEN):
            notes.append("A recipe takes valid episodes and fetches them, so it cannot choose by verdict or download.")
        if _mentions(clauses, ["export_split"]):
            notes.append("A recipe cannot choose by export_split, so it takes both sides. For one side, save a list.")
        kept = [each for each in clauses if each.column not in _OUTCOMES]
        if shard := dict(parameters).get("shard"):
            own = base.shard(shard)
            place = [("is.config", own.config), ("is.split", own.split), ("in.shard_id", f"{own.id}..{own.id + 1}")]
            kept += scope.index.clauses(place)
        choice = ({"where": all_of(kept)} if kept else {}) | ({"episodes": episodes} if episodes else {}) | choice
        configs = [value for name, value in parameters if name == "is.config"]
        offered = {each.config for each in base.listed}
        if configs and offered.issuperset(configs) and not isinstance(base.recipe.source.parts, dict):
            keys["source"]["configs"] = configs  # The other configs need not be scouted.
    taken = {identifier(each.name) for each in registered_recipes(home).recipes}
    name = next(each for each in chain([_NAME], (f"{_NAME}_{n}" for n in count(2))) if each not in taken)
    # It must not publish over the base's exports.
    exports = [export.changed(leave_out=("to", "private")) | {"video": export.video} for export in base.recipe.exports]
    rest = {key: value for key, value in keys.items() if key not in ("name", "source", "select", "schedule", "exports")}
    head = {"name": name, "source": keys["source"]} | ({"select": choice} if choice else {})
    return Draft(base, head | rest | {"exports": list(map(_briefly, exports))}, notes)


def list_path(home: Home, name: str) -> Path:
    if not _LIST_NAME.fullmatch(name):
        raise UsageError(f"'{name[:120]}' cannot name a list. Use up to 100 letters, digits, dots, - and _.")
    return home.root / "lists" / f"{name.removesuffix('.txt')}.txt"


def save_list(path: Path, ids: Iterable[str], without: Collection[str]) -> int:
    """Returns how many it holds."""
    if not (kept := [each for each in dict.fromkeys(ids) if each not in without]):
        raise UsageError("The list would be empty. Tick some episodes in, or widen the filter.")
    if path.exists():
        raise UsageError(f"{path} exists, and a recipe may depend on it. Choose another name.")
    with replacing(path) as partial, partial.open("w") as file:
        file.writelines(f"{each}\n" for each in kept)
    return len(kept)


def _base(scope: Scope, clauses: Sequence[Clause], listed: Path | None) -> tuple[Job, list[str]]:
    """A recipe has one `source`: that which covers most of what is wanted. Then the most columns and shards win."""
    if not scope.jobs:
        raise UsageError("No recipe of this home has run, so there is no source to name. Run one first.")
    index, ids = scope.index, read_episode_list(listed).ids if listed else None
    matching = index.places(index.mask(clauses))
    wanted = matching if ids is None else index.places(index.mask_of_ids(ids))

    def fit(job: Job) -> tuple[int, ...]:
        columns = job.recipe.columns
        needed = 0 if listed else sum(_mentions(clauses, [name]) for name in columns)
        return needed, _covered(job, wanted), _covered(job, matching), len(columns), len(job.listed)

    base = max(scope.jobs, key=fit)
    notes = [f"Its source, cameras and exports are those of the recipe {base.recipe.name}."]
    covered, found = _covered(base, wanted), sum(wanted.values())
    if (outside := (found if ids is None else len(ids)) - covered) > 0:
        kind = "listed" if listed else "matching"
        notes.append(f"{outside:,} of the {kind} episodes are outside its `source`, and are not in it.")
    if listed and found > covered + max(outside, 0):
        notes.append("Another source has episodes with the same ids. To take those, filter by source before you save.")
    return base, notes


def _covered(job: Job, places: Mapping[Place, int]) -> int:
    shards = {(job.store.origin, each.config, each.split, each.id) for each in job.listed}
    return sum(
        episodes
        for (source, config, split, shard_id, part), episodes in places.items()
        if (source, config, split, shard_id) in shards and part in (job.recipe.source.parts_of(config) or [part])
    )


def _mentions(clauses: Sequence[Clause], columns: Iterable[str]) -> bool:
    names = re.compile(rf"\b({'|'.join(map(re.escape, columns))})\b", re.IGNORECASE)
    return any(names.search(re.sub("'[^']*'", "", each.sql)) for each in clauses)


def _briefly(export: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that a reader of the recipe would fill in alike."""
    usual = Export.model_validate({key: export[key] for key in ("format", "layout") if key in export})
    return {key: value for key, value in export.items() if key not in ("name", "video") or value != getattr(usual, key)}
