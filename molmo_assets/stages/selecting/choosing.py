"""Which scouted episodes a recipe would take, if their videos prove sound."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import orjson

from molmo_assets.catalog.commercial import Clearance
from molmo_assets.catalog.findings import Findings, Row, package_of
from molmo_assets.catalog.sql import Filter
from molmo_assets.episode import require_cameras
from molmo_assets.errors import MISFITS, BadEpisode, Reason, UsageError
from molmo_assets.quality.checks import check_visibility
from molmo_assets.recipe.values import cameras_for
from molmo_assets.source.layout import Package
from molmo_assets.stages.job import Job, Shard, manifest_file


@dataclass
class Candidates:
    by_package: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    left_out: Counter[str] = field(default_factory=Counter)
    """How many episodes, by cause."""
    misfits: list[str] = field(default_factory=list)
    """About episodes that lack what the recipe names, which may be misspelt."""


class Chooser:
    def __init__(self, job: Job) -> None:
        self.job, where = job, job.recipe.select.where
        self._filter = None if where is None else Filter(where)
        self._clearances: dict[tuple[str, str], Clearance] = {}

    def worth_scouting(self, shard: Shard, packages: Iterable[Package]) -> list[Package]:
        clearance = self._clearance(shard)
        return [package for package in packages if clearance is None or clearance.allows_any(package.name)]

    def candidates(self, shard: Shard, scouted: Findings, packages: Iterable[Package] | None = None) -> Candidates:
        found, clearance = Candidates(), self._clearance(shard)
        try:
            matches = self._filter.matches(scouted.table) if self._filter and len(scouted.table) else None
        except UsageError as error:
            raise UsageError(f"{self.job.recipe.label}: {error}") from None
        for row in scouted.table.to_pylist() if packages is None else scouted.rows(packages):
            try:
                if matches is not None and row["episode_id"] not in matches:
                    found.left_out["select.where"] += 1
                elif row["valid"] is False:
                    found.left_out[row["reason"]] += 1
                elif clearance and not clearance.allows(package_of(row), row["ordinal"]):
                    found.left_out["select.commercial_only"] += 1
                else:
                    self._check(row)
                    found.by_package[package_of(row)].append(row)
            except BadEpisode as why:
                found.left_out[why.reason.value] += 1
                if why.reason in MISFITS:
                    found.misfits.append(f"{row['h5']} traj_{row['traj']}: {why}")
        return found

    def misfit(self, sentence: str) -> UsageError:
        return UsageError(
            f"{self.job.recipe.label} fits none of the episodes that it selects. {sentence} "
            "Check `cameras` and `validate.visibility`."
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
