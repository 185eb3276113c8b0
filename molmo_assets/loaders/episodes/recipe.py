"""A recipe in a home: the episodes that it chose and found valid, with its transforms."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.catalog.columns import column_fields, with_columns
from molmo_assets.catalog.tables import read_episodes, with_robot_named
from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import MolmoAssetsError, UsageError, suggest
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import is_outdated
from molmo_assets.io.home import Home
from molmo_assets.io.parquet import read_table
from molmo_assets.loaders.episodes.options import RootOptions
from molmo_assets.loaders.episodes.root import Listed, Root
from molmo_assets.pipeline.fetching.listing import chosen_episodes, held_out_episodes
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.running import why_blocked
from molmo_assets.pipeline.selecting.columns import ShardColumns
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import current_recipes
from molmo_assets.recipe.settings import Recipe
from molmo_assets.sources.manifests import choose_splits
from molmo_assets.sources.packages import HELDOUT


class RecipeRoot(Root):
    """A unit is an episode. It holds 20 bytes of each, and finds the rest in its shard's verdicts when it is read."""

    remedy = "Run its recipe again"

    def __init__(self, home: Path, options: RootOptions, *, needs_depth: bool) -> None:
        recipe = _recipe_of(located := Home.locate(home), options.recipe)
        self._run = f"Run `molmo-assets run {recipe.label} --home {located.root}` first."
        if not recipe.keep_raw and recipe.source.repo:
            raise UsageError(f"{recipe.label} has `keep_raw: false`, so its episodes are not on disk. Remove that key.")
        if (job := Job.find(located, recipe)) is None or (recipe.select.has_picks and job.picks is None):
            raise UsageError(f"{recipe.label} has not been run as it is now. {self._run}")
        self.name, self.source = f"recipe {recipe.name}", job.source
        self.robot, self.cameras, self.transforms = recipe.source.robot, recipe.cameras, job.fingerprints.transform_code

        meets = _condition(job, options.where) if options.where else None
        self._files, ids, sizes = [], [], []
        for shard in _shards_of(job, options):
            self._files.append(file := self._verdicts_of(job, shard))
            rows = _read(file, ["episode_id", "valid", "frames", *["depth_fault"] * needs_depth])
            is_used = pc.and_(rows["valid"], pc.is_null(rows["depth_fault"])) if needs_depth else rows["valid"]
            if (chosen := chosen_episodes(job, shard)) is not None:
                is_used = pc.and_(is_used, _is_among(rows, chosen))
            if recipe.select.holdout:
                is_used = pc.and_(
                    is_used, pc.equal(_is_among(rows, held_out_episodes(job, shard)), options.split == HELDOUT)
                )
            if meets:
                is_used = pc.and_(is_used, _is_among(rows, meets(shard, read_episodes(file))))
            rows = rows.filter(is_used)
            ids.append(np.frombuffer(bytes.fromhex("".join(rows["episode_id"].to_pylist())), ">u8"))
            sizes.append(rows["frames"].to_numpy())
        self._ids, self.sizes = np.concatenate(ids), np.concatenate(sizes).astype(np.int64).clip(1)
        self._ends = np.cumsum(list(map(len, ids)))
        self.identity = sha256(self._ids.tobytes() + self.sizes.tobytes()).hexdigest()

    def episodes(self, unit: int) -> Sequence[Listed]:
        file, episode_id = self._files[np.searchsorted(self._ends, unit, side="right")], f"{self._ids[unit]:016x}"
        rows = _read(file, ["episode_id", "config", "split", "part", "house", "traj", "h5"])
        for row in rows.filter(pc.equal(rows["episode_id"], episode_id)).to_pylist():
            return [Listed(self.source.recording(row), row["traj"], int(self.sizes[unit]))]
        raise MolmoAssetsError(f"{self.name} has lost the episode {episode_id} since it was opened. Open it again.")

    def read(self, listed: Listed) -> Episode:
        return self.source.episode(listed.ref)

    def _verdicts_of(self, job: Job, shard: Shard) -> Path:
        step = shard_steps(job, shard)["validation_mask"]
        if (receipt := step.receipt()) is None or is_outdated(receipt.notes):
            raise UsageError(f"{job.recipe.label}, as it is now, has not validated {shard.key}. {self._run}")
        if why := why_blocked(job, shard, receipt):
            raise UsageError(why)
        return step.file("parquet")


def _recipe_of(home: Home, name: str | None) -> Recipe:
    """As it would be run now, so that an edit is never passed over in silence."""
    found = current_recipes(home)
    recipes = {recipe.name: recipe for recipe in found.recipes}
    if name is None and len(recipes) == 1 and not found.broken:
        return found.recipes[0]
    if name in found.broken:
        raise UsageError(found.broken[name])
    if name and (name in recipes or Path(name).is_file()):
        return recipes.get(name) or read_recipe(Path(name))
    lack = f"has no recipe '{name}'" if name else "is a home, so give `recipe`"
    raise UsageError(f"EpisodeDataset: {home.root} {lack}. {suggest(name or '?', recipes)}")


def _shards_of(job: Job, options: RootOptions) -> list[Shard]:
    places = {
        shard: {(shard.config, shard.split), *[(shard.config, HELDOUT)] * job.holds_out_of(shard)}
        for shard in job.shards
    }
    pairs = choose_splits(set().union(*places.values()), options.config, [options.split], job.recipe.label)
    return [shard for shard, own in places.items() if not own.isdisjoint(pairs)]


def _condition(job: Job, where: str) -> Callable[[Shard, pa.Table], set[str]]:
    from molmo_assets.catalog.sql import Filter  # DuckDB is slow to import.

    fields = column_fields(job.fingerprints.column_code)
    condition = Filter(where, fields)

    def meets(shard: Shard, rows: pa.Table) -> set[str]:
        named = with_robot_named(rows, job.recipe.source.robot)
        return condition.matches(with_columns(named, fields, ShardColumns(job, shard).values()))

    return meets


def _is_among(rows: pa.Table, ids: Iterable[str]) -> pa.Array:
    return pc.is_in(rows["episode_id"], pa.array(list(ids), pa.string()))


def _read(file: Path, columns: list[str]) -> pa.Table:
    try:
        return read_table(file, columns)
    except (OSError, pa.ArrowException) as error:
        raise MolmoAssetsError(
            f"{file} is missing or damaged ({error}). Run its recipe, which writes it again."
        ) from None
