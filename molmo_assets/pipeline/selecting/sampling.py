"""The episodes that would fill a quota, by all that is known so far. An unjudged one is taken to be valid."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from molmo_assets.catalog.package_table import PackageTable, Row
from molmo_assets.catalog.quota import Quota, in_equal_shares
from molmo_assets.catalog.tables import EPISODES, SCOUTED
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import Reason
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.planning import verdicts_file
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.selecting.columns import values_in
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.upgrading.verdicts import settled_packages
from molmo_assets.sources.packages import Package

PackageRef = tuple[Shard, Package]
MOST_SCOUTED_AHEAD = 256
_MISFITS_BEFORE_STOPPING = 200


@dataclass(frozen=True, slots=True)
class Pick:
    shard: Shard
    package: Package
    episode_id: str | None = None
    """None stands for an episode that a package may hold which could not be scouted."""
    house: str | None = None
    success: bool | None = None
    is_judged: bool = False
    value: object = None
    """In the column that `select.balance` names."""


def in_fair_order(job: Job, package_refs: Iterable[PackageRef]) -> list[PackageRef]:
    """By hash, so it is the same on every machine, whatever the home already holds."""
    seed = job.recipe.select.seed
    return sorted(package_refs, key=lambda ref: fingerprint(seed, ref[0].config, ref[0].split, ref[1].name))


class QuotaSampler:
    def __init__(self, job: Job) -> None:
        self.job, self.select, self.episode_filter = job, job.recipe.select, EpisodeFilter(job)
        self.packages = {
            shard: self.episode_filter.worth_scouting(shard, packages) for shard, packages in every_package(job)
        }
        self.misfits: dict[Shard, list[str]] = {}
        self.has_fitted = False
        self._rejections: dict[Shard, tuple[Rejections, Rejections]] = {}
        self.reached: list[PackageRef] = []
        """The packages that the last call of `picks` looked at."""
        self._known: dict[Shard, dict[Package, list[Pick]]] = {}
        self._offered: dict[Shard, dict[Package, set[object]]] = defaultdict(dict)
        """The values to balance that a package seemed to have, before it was judged."""

    def order(self, split: str) -> list[PackageRef]:
        shards = (shard for shard in self.packages if shard.split == split)
        return in_fair_order(self.job, ((shard, each) for shard in shards for each in self.packages[shard]))

    def forget(self, shard: Shard) -> None:
        self._known.pop(shard, None)

    def picks(self, order: Sequence[PackageRef], scout: Callable[[list[PackageRef]], object]) -> list[Pick]:
        """`scout` is handed packages that are not known yet. One that stays unknown keeps its places empty."""
        count, per_house = self.select.episodes or 0, self.select.per_house
        quota: Quota[Pick] = Quota(count, per_house)
        self.reached = []
        if self.select.balance:
            return self._balanced(order, scout)
        for place, (shard, package) in enumerate(order):
            if not quota.missing:
                break
            if package not in self._of(shard):
                # Half of what the rate so far calls for, so that the last step overshoots by little.
                likely = quota.missing * place / (count - quota.missing + 1) / 2
                ahead = min(max(math.ceil(quota.missing / per_house), int(likely)), MOST_SCOUTED_AHEAD)
                scout(
                    [
                        package_ref
                        for package_ref in islice(order, place, place + ahead)
                        if package_ref[1] not in self._of(package_ref[0])
                    ]
                )
            self.reached.append((shard, package))
            for pick in self._of(shard).get(package, [Pick(shard, package)] * per_house):
                quota.offer(pick, (shard.config, pick.house or package.name))
                self.has_fitted = True
            self._require_a_fit_soon()
        return quota.taken()

    def _balanced(self, order: Sequence[PackageRef], scout: Callable[[list[PackageRef]], object]) -> list[Pick]:
        """Each value has a quota of its own. Any package may hold a rare one, so none is taken until all are known."""
        count = self.select.episodes or 0
        for shard in sorted({shard for shard, _ in order}, key=lambda shard: shard.key):
            if unknown := [(shard, package) for package in self.packages[shard] if package not in self._of(shard)]:
                scout(unknown)
            self.has_fitted |= any(self._of(shard).values())
            self._require_a_fit_soon()
        if unknown := [(shard, package) for shard, package in order if package not in self._of(shard)]:
            return [Pick(*package_ref) for package_ref in unknown]
        quotas: dict[object, Quota[Pick]] = defaultdict(lambda: Quota(count, self.select.per_house))
        for shard, package in order:
            for pick in self._of(shard)[package]:
                quotas[pick.value].offer(pick, (shard.config, pick.house))
        values = sorted(quotas, key=lambda value: fingerprint(self.select.seed, value))
        picks = in_equal_shares([quotas[value].taken() for value in values], count)
        self.reached = list(self._on_the_way_to(picks, order))
        return picks

    def _on_the_way_to(self, picks: Sequence[Pick], order: Sequence[PackageRef]) -> Iterator[PackageRef]:
        """For each value, the packages that offered it, up to the last that gave a pick."""
        awaited = defaultdict(set)
        for pick in picks:
            awaited[pick.value].add(pick.package)
        for shard, package in order:
            if values := [value for value in self._offered[shard][package] if awaited[value] or not picks]:
                yield shard, package
                for value in values:
                    awaited[value].discard(package)

    def _require_a_fit_soon(self) -> None:
        if not self.has_fitted and sum(map(len, self.misfits.values())) >= _MISFITS_BEFORE_STOPPING:
            self.require_a_fit()

    def require_a_fit(self) -> None:
        """Episodes that lack what the recipe names are a mistake of the recipe only if no split has any other."""
        if self.misfits and not self.has_fitted:
            raise self.episode_filter.misfit(next(iter(self.misfits.values()))[0], self.rejections()[0])

    def rejections(self) -> tuple[Rejections, Rejections]:
        """Of all that is known: by scouting, and by the validation of what that let through."""
        totals = Rejections(), Rejections()
        for shard in list(self._rejections):
            self._of(shard)
            for total, own in zip(totals, self._rejections[shard], strict=True):
                total.merge(own)
        return totals

    def _of(self, shard: Shard) -> dict[Package, list[Pick]]:
        """For each scouted package, the episodes that may be taken, in their seeded order."""
        if shard in self._known:
            return self._known[shard]
        scouted = PackageTable(self.job.paths.scouted_file(shard), SCOUTED)
        unknown = set(self.episode_filter.unscouted(shard, scouted, self.packages[shard]))
        packages = [package for package in self.packages[shard] if package not in unknown]
        found = self.episode_filter.candidates(shard, scouted, packages)
        judged = PackageTable(verdicts_file(self.job, shard), EPISODES)
        settled = settled_packages(self.job, shard, judged, packages)
        verdicts = {row["episode_id"]: self._as_needed(row) for row in judged.rows(settled)}
        self._known[shard] = {}
        values = values_in(self.job, shard, scouted.table, self.select.balance) if self.select.balance else {}
        for package in packages:
            is_judged, rows = package in settled, found.by_package.get(package.name, [])
            if self.select.balance:
                self._offered[shard][package] = {values[row["episode_id"]] for row in rows}
            self._known[shard][package] = [
                Pick(
                    shard,
                    package,
                    row["episode_id"],
                    row["house"],
                    row["success"],
                    is_judged,
                    values.get(row["episode_id"]),
                )
                for row in sorted(rows, key=lambda row: fingerprint(self.select.seed, row["episode_id"]))
                if not is_judged or (row["episode_id"] in verdicts and not verdicts[row["episode_id"]]["reason"])
            ]
        found.left_out.merge(
            Rejections.among((), (s for each in packages for s in scouted.notes[each.name]["unreadable"]))
        )
        candidates = (row["episode_id"] for rows in found.by_package.values() for row in rows)
        self._rejections[shard] = found.left_out, Rejections.among(filter(None, map(verdicts.get, candidates)))
        if found.misfits:
            self.misfits[shard] = found.misfits
        return self._known[shard]

    def _as_needed(self, verdict: Row) -> Row:
        """An export with depth must get its full count too."""
        if verdict["depth_fault"] and self.job.recipe.exports_depth:
            return verdict | {"reason": Reason.DEPTH_INVALID, "detail": verdict["depth_fault"]}
        return verdict
