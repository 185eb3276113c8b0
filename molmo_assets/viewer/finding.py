"""From what a user has in hand, to an episode's catalog row and the recipes that hold it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.core.errors import MolmoAssetsError, UsageError, suggest
from molmo_assets.engine.job import Job
from molmo_assets.io.checksums import mark_as_suspect
from molmo_assets.io.home import Home
from molmo_assets.recipe.registry import registered_recipes

Record = dict[str, Any]
"""A row of a parquet table."""

# Every sample's key starts with its episode's id, and every member's name with its key.
_NAME = re.compile(r"(?P<id>[0-9a-fA-F]{1,16})(?P<sample>(?<=\w{16})-[^.]+)?(?P<member>(?<=[^.]{16})\..*)?")
_MEMBER_STEP = re.compile(r"\.\((-?\d{1,9}),\d+\)\.")
_MOST_MATCHES = 20
_LEAST_DIGITS = 4


@dataclass(frozen=True)
class EpisodeQuery:
    id_prefix: str
    sample: str | None
    """The key of an exported sample, if it says more than the episode's id."""
    step: int
    """Where the page opens: a WebDataset member names its frame."""

    @classmethod
    def parse(cls, text: str) -> "EpisodeQuery":
        if not (name := _NAME.fullmatch(PurePosixPath(text.strip()).name)):
            raise UsageError(
                f"'{text}' names no episode. Give an episode_id from the catalog or the start of one, "
                "or an exported sample's key or member name."
            )
        if len(name["id"]) < _LEAST_DIGITS:
            raise UsageError(
                f"'{text}' is too short for an episode_id: give at least {_LEAST_DIGITS} digits. For an episode's "
                "number in a LeRobot export, use --export DIR --index N."
            )
        step = _MEMBER_STEP.search(name["member"] or "")
        prefix = name["id"].lower()
        return cls(prefix, name["sample"] and prefix + name["sample"], max(0, int(step[1])) if step else 0)


@dataclass(frozen=True)
class Found:
    row: Record
    jobs: list[Job]
    """The recipes that share this copy of the episode; none if they have been removed or changed."""
    notes: list[str]


def find_episode(home: Home, id_prefix: str, recipe: str | None = None) -> Found:
    rows = _catalog_rows(home, id_prefix)
    recipes = registered_recipes(home).recipes
    if recipe and recipe not in (names := [each.name for each in recipes]):
        raise UsageError(f"{home.root} has no recipe '{recipe}'. {suggest(recipe, names)}")
    jobs = [job for each in recipes if (job := Job.find(home, each))]
    copies = copies_of(rows, jobs)
    chosen = [copy for copy in copies if recipe is None or recipe in _names(copy)]
    if not chosen:
        raise UsageError(f"Recipe '{recipe}' does not hold episode {rows[0]['episode_id']}. Leave out --recipe.")
    found = chosen[0]
    others = [name for copy in copies if copy is not found for name in _names(copy)]
    choice = f"Another source or revision has an episode with this id. To see it, give --recipe {' or '.join(others)}."
    in_order = sorted(found.jobs, key=lambda job: job.recipe.name != recipe)
    return Found(found.row, in_order, [*found.notes, choice] if others else found.notes)


def copies_of(rows: list[Record], jobs: list[Job]) -> list[Found]:
    """`rows` are all that the catalog has of one id, in its order."""
    sources = dict.fromkeys(row["source"] for row in rows)
    return [copy for source in sources for copy in _copies([row for row in rows if row["source"] == source], jobs)]


def rows_starting_with(path: Path, column: str, prefix: str) -> Iterator[Record]:
    """Reads the other columns only where there is a match."""
    try:
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                matches = pc.starts_with(file.read_row_group(group, [column])[column], prefix)
                if pc.any(matches).as_py():
                    for batch in file.read_row_group(group).filter(matches).to_batches(256):
                        yield from batch.to_pylist()
    except (pa.ArrowException, OSError, KeyError) as error:
        mark_as_suspect(path)
        raise MolmoAssetsError(f"{path} cannot be read ({error}). Run its recipe again, which rebuilds it.") from None


def _catalog_rows(home: Home, id_prefix: str) -> list[Record]:
    path = home.catalog / "episodes.parquet"
    if not path.is_file():
        raise UsageError(f"{home.root} has no catalog. Run a recipe first, or give --home.")
    rows = list(islice(rows_starting_with(path, "episode_id", id_prefix), _MOST_MATCHES))
    ids = sorted({row["episode_id"] for row in rows})
    if not ids:
        raise UsageError(f"{path} has no episode {id_prefix}. Check the id and --home.")
    if len(ids) > 1:
        raise UsageError(f"Several episodes start with {id_prefix}, such as {', '.join(ids[:5])}. Give more digits.")
    return rows


def _copies(rows: list[Record], jobs: list[Job]) -> list[Found]:
    """`rows` are of one source. Revisions whose shards conflict each have a store, and can each have a row."""
    places = {(row["config"], row["split"], row["shard_id"]) for row in rows}
    stores: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.store.id):
        if job.store.origin == rows[0]["source"] and any((s.config, s.split, s.id) in places for s in job.shards):
            stores.setdefault(job.store.id, []).append(job)
    if len(stores) == len(rows):
        # The catalog lists its stores in the order of their ids.
        return [Found(row, sharing, []) for row, sharing in zip(rows, stores.values(), strict=True)]
    doubt = "This home has several revisions of its source, and the verdict may be that of another."
    return [Found(rows[0], sharing, [doubt]) for sharing in stores.values()] or [Found(rows[0], [], [])]


def _names(found: Found) -> list[str]:
    return [job.recipe.name for job in found.jobs]
