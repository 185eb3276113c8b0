"""The values of a recipe's own columns in one shard, which grow a package at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.catalog.columns import column_fields, column_values
from molmo_assets.catalog.package_table import PackageRows, PackageTable, package_of
from molmo_assets.catalog.tables import EPISODES, with_robot_named
from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.user_code import UserCode, UserCodeError
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.sources.base import Source
from molmo_assets.sources.packages import Package
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S


class ShardColumns:
    def __init__(self, job: Job, shard: Shard) -> None:
        self.job, self.fields = job, column_fields(job.fingerprints.column_code)
        place = [EPISODES.field(name) for name in ("episode_id", "part", "package")]
        self.tables = {
            each.name: PackageTable(
                job.paths.column_file(shard, each.name),
                pa.schema([*place, pa.field("value", each.type)], EPISODES.metadata),
            )
            for each in self.fields
        }

    def lacking(self, packages: Sequence[Package], scouted: PackageTable) -> set[str]:
        """Their names. Values may also be from a scouting, here or elsewhere, that saw only some of the episodes."""
        names: set[str] = set()
        for own in self.tables.values():
            has_value = pc.is_in(scouted.table["episode_id"], own.table["episode_id"].combine_chunks())
            rows = scouted.table.select(["part", "package", "valid"]).filter(pc.invert(has_value)).to_pylist()
            names.update(package_of(row) for row in rows if row["valid"] is not False)
            names.update(package.name for package in own.lacking(packages))
        return names

    def values(self) -> dict[str, dict[str, Any]]:
        """By column and episode id."""
        return {
            name: dict(zip(each.table["episode_id"].to_pylist(), each.table["value"].to_pylist(), strict=True))
            for name, each in self.tables.items()
        }

    def compute(self, episodes: Mapping[Package, Sequence[EpisodeRef]], executor: Executor) -> None:
        """The caller has the shard's lock. Only values that are not stored yet are computed."""
        job, known = self.job, self.values()
        refs = [ref for own in episodes.values() for ref in own]
        due = [
            (ref, {name: code for name, code in job.fingerprints.column_code.items() if ref.id not in known[name]})
            for ref in refs
        ]
        due = [task for task in due if task[1]]
        work = partial(_values, job.source, job.recipe.source.robot)
        for (ref, columns), result in zip(due, executor.map(work, due, timeout_s=EPISODE_TIMEOUT_S), strict=True):
            if isinstance(result, TaskFailure):
                raise UserCodeError(
                    f"columns: {', '.join(columns)} crashed or hung twice on {ref.label} ({result.cause})."
                )
            if isinstance(result, MolmoAssetsError):
                raise result
            for name, value in result.items():
                known[name][ref.id] = value
        for name, table in self.tables.items():
            table.add({package.name: _rows(package, own, known[name]) for package, own in episodes.items()})


def values_in(job: Job, shard: Shard, episodes: pa.Table, column: str) -> dict[str, Any]:
    """By episode id, a column of the catalog or of the recipe's own."""
    ids = episodes["episode_id"].to_pylist()
    if column in job.recipe.columns:
        known = ShardColumns(job, shard).values()[column]
        return {episode_id: known.get(episode_id) for episode_id in ids}
    return dict(zip(ids, with_robot_named(episodes, job.recipe.source.robot)[column].to_pylist(), strict=True))


def _values(
    source: Source, robot: str | None, task: tuple[EpisodeRef, Mapping[str, UserCode]]
) -> dict[str, Any] | MolmoAssetsError:
    return column_values(source, robot, task[1], task[0])


def _rows(package: Package, refs: Sequence[EpisodeRef], values: Mapping[str, Any]) -> PackageRows:
    place = {"part": package.part, "package": package.path}
    return PackageRows([place | {"episode_id": ref.id, "value": values[ref.id]} for ref in refs], {})
