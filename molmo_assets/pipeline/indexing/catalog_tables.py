"""The catalog's tables, from the shards' small results. Of two findings on an episode, the earlier one speaks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.catalog.columns import column_field, with_columns
from molmo_assets.catalog.package_table import PackageTable, package_of
from molmo_assets.catalog.tables import (
    CATALOGUED,
    EPISODES,
    PACKAGES,
    SCOUTED,
    catalog_files,
    with_export_split,
    with_robot_named,
)
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.parquet import TableWriter, table_writer
from molmo_assets.pipeline.fetching.listing import chosen_packages, every_package
from molmo_assets.pipeline.indexing.catalog_plan import PlannedHome
from molmo_assets.pipeline.planning import ShardPlan, verdicts_file
from molmo_assets.pipeline.selecting.columns import ShardColumns
from molmo_assets.pipeline.selecting.holdout import held_out_among
from molmo_assets.pipeline.validating import read_verdicts
from molmo_assets.sources.packages import Package

_STATES = ("pending", "scouted", "downloaded", "validated")


def write_catalog_tables(folder: Path, planned: PlannedHome, counts: Counter[str]) -> dict[str, Path]:
    files = catalog_files(folder)
    places = sorted({(job.store.id, shard.config, shard.split) for job, _ in planned for shard in job.listed})
    owners = column_owners(planned)
    more = [column_field(name, job.fingerprints.column_code[name]) for name, job in owners.items()]
    with ExitStack() as stack:
        episodes = stack.enter_context(
            table_writer(files["episodes"], pa.schema([*CATALOGUED, *more], EPISODES.metadata))
        )
        packages = stack.enter_context(table_writer(files["packages"], PACKAGES))
        for store, config, split in places:
            listings: dict[int, list[_Listing]] = defaultdict(list)
            for job, plans in (each for each in planned if each[0].store.id == store):
                by_shard = {each.shard: each for each in plans}
                for shard, own in every_package(job, only=(config, split)):
                    listings[shard.id].append(_Listing(job, shard, own, by_shard.get(shard)))
            merged = _Split(episodes, packages, counts, owners, more)
            for _, of_shard in sorted(listings.items()):
                merged.add_shard(of_shard)
    return files


def column_owners(planned: PlannedHome) -> dict[str, Job]:
    """By column, the first recipe that has one of that name."""
    owners: dict[str, Job] = {}
    for job, _ in planned:
        owners |= {name: job for name in job.fingerprints.column_code if name not in owners}
    return owners


@dataclass(frozen=True)
class _Listing:
    """A shard, as one recipe sees it."""

    job: Job
    shard: Shard
    packages: list[Package]
    plan: ShardPlan | None


@dataclass(frozen=True)
class _Found:
    state: str
    unreadable: dict[str, list[str]]
    """For each package that is in that state."""
    episodes: pa.Table | None = None


@dataclass
class _Split:
    episodes: TableWriter
    packages: TableWriter
    counts: Counter[str]
    owners: dict[str, Job]
    more: list[pa.Field]
    places: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By episode: its shard, and the recipe that found it there."""

    def add_shard(self, listings: list[_Listing]) -> None:
        source, shard_id = listings[0].job.store.origin, listings[0].shard.id
        packages = {package.name: package for listing in listings for package in listing.packages}
        states: dict[str, dict[str, Any]] = {}
        values: dict[str, dict[str, Any]] = defaultdict(dict)
        for listing in listings:
            for name, by_id in ShardColumns(listing.job, listing.shard).values().items():
                if listing.job.fingerprints.columns[name] == self.owners[name].fingerprints.columns[name]:
                    values[name] |= by_id
        findings = ((found, each.job.recipe) for each in listings for found in _findings(each))
        for found, recipe in sorted(findings, key=lambda each: -_STATES.index(each[0].state)):
            for name, unreadable in found.unreadable.items():
                states.setdefault(name, {"state": found.state, "unreadable_files": unreadable})
            if found.episodes:
                named = with_robot_named(found.episodes.select(EPISODES.names), recipe.source.robot)
                held_out = set[str]().union(
                    *(held_out_among(each.job, each.shard, found.episodes) for each in listings)
                )
                table = with_columns(with_export_split(named, held_out), self.more, values)
                self._add_episodes(table, shard_id, recipe.name)
        rows = [
            {column: getattr(package, column, None) for column in PACKAGES.names}
            | {"source": source, **states.get(name, {"state": "pending", "unreadable_files": []})}
            for name, package in packages.items()
        ]
        self.counts.update(packages=len(rows))
        self.packages.add(pa.Table.from_pylist(rows, PACKAGES))

    def _add_episodes(self, table: pa.Table, shard_id: int, recipe: str) -> None:
        ids, place = table["episode_id"].to_pylist(), (shard_id, recipe)
        for row, episode_id in enumerate(ids):
            # Recipes with snapshots of different ages may well see one house in two shards.
            if (first := self.places.get(episode_id, place))[0] != shard_id and first[1] == recipe:
                raise MolmoAssetsError(
                    f"{table['h5'][row]} is in shard {first[0]} and in shard {shard_id}, so one replaced the other "
                    "on disk. The repo must hold each house once: choose another `source.revision`."
                )
        table = table.filter(pa.array([episode_id not in self.places for episode_id in ids], pa.bool_()))
        self.places.update(dict.fromkeys(ids, place))
        self.counts.update(episodes=len(table), valid=pc.sum(table["valid"]).as_py() or 0)
        self.episodes.add(table)


def _findings(listing: _Listing) -> Iterator[_Found]:
    job, shard, plan = listing.job, listing.shard, listing.plan
    if plan and "downloaded" in plan.done:
        fetched = chosen_packages(job, shard) if job.recipe.select.is_used else listing.packages
        if verdicts := plan.done.get("validation_mask"):
            unreadable = {each.name: verdicts.notes["unreadable_files"].get(each.name, []) for each in fetched}
            yield _Found("validated", unreadable, read_verdicts(plan.steps["validation_mask"]))
        yield _Found("downloaded", {package.name: [] for package in fetched})
    if job.recipe.select.is_used:
        names = {package.name for package in listing.packages}
        files = {
            "validated": (verdicts_file(job, shard), EPISODES),
            "scouted": (job.paths.scouted_file(shard), SCOUTED),
        }
        for state, file in files.items():
            findings = PackageTable(*file)
            listed = [package_of(row) in names for row in findings.table.select(["part", "package"]).to_pylist()]
            unreadable = {name: note["unreadable"] for name, note in findings.notes.items() if name in names}
            yield _Found(state, unreadable, findings.table.filter(pa.array(listed, pa.bool_())))
