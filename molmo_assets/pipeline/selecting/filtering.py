"""Which scouted episodes a recipe would take, if their videos prove sound."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

import orjson

from molmo_assets.catalog.columns import column_fields, with_columns
from molmo_assets.catalog.commercial import Clearance
from molmo_assets.catalog.package_table import PackageTable, Row, package_of
from molmo_assets.catalog.sql import Filter
from molmo_assets.catalog.tables import with_robot_named
from molmo_assets.core.episode import require_cameras
from molmo_assets.core.errors import MISFITS, BadEpisode, Reason, UsageError
from molmo_assets.engine.job import Job
from molmo_assets.engine.paths import manifest_file
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.selecting.columns import ShardColumns
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.packages import Package
from molmo_assets.validation.checks import check_visibility

_UNKNOWN_TO_VERSION_1 = {"object", "receptacle", "object_id", "receptacle_id", "object_phrases"}


@dataclass
class Candidates:
    by_package: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    left_out: Rejections = field(default_factory=Rejections)
    misfits: list[str] = field(default_factory=list)
    """About episodes that lack what the recipe names, which may be misspelt."""


class EpisodeFilter:
    def __init__(self, job: Job, only: Container[str] | None = None) -> None:
        """`only` are the ids of a list."""
        self.job, self._only, where = job, only, job.recipe.select.where
        self._filter = None if where is None else Filter(where, column_fields(job.fingerprints.column_code))
        self._clearances: dict[tuple[str, str], Clearance] = {}

    def worth_scouting(self, shard: Shard, packages: Iterable[Package]) -> list[Package]:
        clearance = self._clearance(shard)
        return [package for package in packages if clearance is None or clearance.allows_any(package.name)]

    def matches(self, shard: Shard, scouted: PackageTable) -> set[str] | None:
        """The ids that meet `select.where`, valid or not. None if there is no filter, or nothing to filter."""
        if not (self._filter and len(scouted.table)):
            return None
        table, columns = with_robot_named(scouted.table, self.job.recipe.source.robot), ShardColumns(self.job, shard)
        try:
            return self._filter.matches(with_columns(table, columns.fields, columns.values()))
        except UsageError as error:
            raise UsageError(f"{self.job.recipe.label}: {error}") from None

    def candidates(self, shard: Shard, scouted: PackageTable, packages: Iterable[Package] | None = None) -> Candidates:
        found, clearance = Candidates(), self._clearance(shard)
        matches, values = self.matches(shard, scouted), ShardColumns(self.job, shard).values()
        for row in scouted.table.to_pylist() if packages is None else scouted.rows(packages):
            if self._only is not None and row["episode_id"] not in self._only:
                continue
            label = f"{row['h5']} traj_{row['traj']}"
            try:
                if matches is not None and row["episode_id"] not in matches:
                    own = {name: each.get(row["episode_id"]) for name, each in values.items()}
                    found.left_out.add("select.where", f"{label}, with {self._filtered_values(row | own)}.")
                elif row["valid"] is False:
                    found.left_out.add(row["reason"], row["detail"])
                elif clearance and not clearance.allows(package_of(row), row["ordinal"]):
                    found.left_out.add("select.commercial_only", f"{label}.")
                else:
                    self._check(row)
                    found.by_package[package_of(row)].append(row)
            except BadEpisode as why:
                found.left_out.add(why.reason, f"{label}: {why}")
                if why.reason in MISFITS:
                    found.misfits.append(f"{label}: {why}")
        found.left_out.kept = sum(map(len, found.by_package.values()))
        return found

    def unscouted(self, shard: Shard, scouted: PackageTable, packages: Sequence[Package]) -> list[Package]:
        """Also those that lack a column: one of the recipe's, or one that an earlier release did not record."""
        named = *(self._filter.columns if self._filter else ()), *self.job.recipe.select.grouping_columns.values()
        asked = _UNKNOWN_TO_VERSION_1.intersection(named)
        earlier = scouted.rows(scouted.outdated(packages)) if asked else []
        lacking = {package_of(row) for row in earlier if any(row[column] is None for column in asked)}
        lacking |= ShardColumns(self.job, shard).lacking(packages, scouted)
        is_trusted = not self.job.paths.full_scan_mark(shard).exists()
        return [
            each
            for each in packages
            if each.name in lacking or not ((note := scouted.notes.get(each.name)) and (is_trusted or note["whole"]))
        ]

    def _filtered_values(self, row: Row) -> str:
        columns = sorted(row.keys() & self._filter.columns) if self._filter else []
        return ", ".join(f"{column} = {row[column]!r}" for column in columns) or "any values"

    def misfit(self, sentence: str, rejections: Rejections) -> UsageError:
        return UsageError(
            f"{self.job.recipe.label} fits none of the episodes that it selects. {sentence} "
            f"Check `cameras` and `validate.visibility`.\n{rejections}"
        )

    def _check(self, row: Row) -> None:
        """The checks that depend on the recipe, as far as they need no video."""
        recipe = self.job.recipe
        if row["steps"] < recipe.validation.min_steps:
            raise BadEpisode(Reason.TOO_SHORT, "it is too short.")
        if row["sightings"] is not None:
            check_visibility(orjson.loads(row["sightings"]), recipe.validation.visibility)
        require_cameras(cameras_for(recipe.cameras, row["robot"]), row["cameras"])

    def _clearance(self, shard: Shard) -> Clearance | None:
        if self.job.commercial is None:
            return None
        if (pair := (shard.config, shard.split)) not in self._clearances:
            self._clearances[pair] = Clearance(manifest_file(self.job.home, self.job.commercial), *pair)
        return self._clearances[pair]
