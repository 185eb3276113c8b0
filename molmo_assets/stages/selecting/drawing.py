"""The episodes that would fill a quota, by all that is known so far. An unjudged one is taken to be valid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from molmo_assets.catalog.findings import Findings, Row
from molmo_assets.catalog.quota import Quota
from molmo_assets.catalog.tables import EPISODES, SCOUTED
from molmo_assets.digests import fingerprint
from molmo_assets.errors import Reason
from molmo_assets.source.layout import Package
from molmo_assets.stages.fetching.listing import every_package
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import verdicts_file
from molmo_assets.stages.rejections import Rejections
from molmo_assets.stages.selecting.choosing import Chooser
from molmo_assets.stages.upgrading.verdicts import settled_packages

Parcel = tuple[Shard, Package]
_MOST_SCOUTED_AHEAD = 256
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


class Draw:
    def __init__(self, job: Job) -> None:
        self.job, self.select, self.chooser = job, job.recipe.select, Chooser(job)
        self.packages = {shard: self.chooser.worth_scouting(shard, packages) for shard, packages in every_package(job)}
        self.misfits: dict[Shard, list[str]] = {}
        self.has_fitted = False
        self._rejections: dict[Shard, tuple[Rejections, Rejections]] = {}
        self.reached: list[Parcel] = []
        """The packages that the last call of `picks` looked at."""
        self._known: dict[Shard, dict[Package, list[Pick]]] = {}

    def order(self, split: str) -> list[Parcel]:
        """By hash, so it is the same on every machine, whatever the home already holds."""
        parcels = [
            (shard, each) for shard, packages in self.packages.items() if shard.split == split for each in packages
        ]
        return sorted(
            parcels, key=lambda parcel: fingerprint(self.select.seed, parcel[0].config, split, parcel[1].name)
        )

    def forget(self, shard: Shard) -> None:
        self._known.pop(shard, None)

    def picks(self, order: Sequence[Parcel], scout: Callable[[list[Parcel]], object]) -> list[Pick]:
        """`scout` is handed packages that are not known yet. One that stays unknown keeps its places empty."""
        count, per_house = self.select.episodes or 0, self.select.per_house
        quota: Quota[Pick] = Quota(count, per_house)
        self.reached = []
        for place, (shard, package) in enumerate(order):
            if not quota.missing:
                break
            if package not in self._of(shard):
                # Half of what the rate so far calls for, so that the last step overshoots by little.
                likely = quota.missing * place / (count - quota.missing + 1) / 2
                ahead = min(max(math.ceil(quota.missing / per_house), int(likely)), _MOST_SCOUTED_AHEAD)
                scout(
                    [parcel for parcel in islice(order, place, place + ahead) if parcel[1] not in self._of(parcel[0])]
                )
            self.reached.append((shard, package))
            for pick in self._of(shard).get(package, [Pick(shard, package)] * per_house):
                quota.offer(pick, (shard.config, pick.house or package.name))
                self.has_fitted = True
            if not self.has_fitted and sum(map(len, self.misfits.values())) >= _MISFITS_BEFORE_STOPPING:
                self.require_a_fit()
        return quota.taken()

    def require_a_fit(self) -> None:
        """Episodes that lack what the recipe names are a mistake of the recipe only if no split has any other."""
        if self.misfits and not self.has_fitted:
            raise self.chooser.misfit(next(iter(self.misfits.values()))[0], self.rejections()[0])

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
        scouted = Findings(self.job.scouted_file(shard), SCOUTED)
        unknown = set(self.chooser.unscouted(shard, scouted, self.packages[shard]))
        packages = [package for package in self.packages[shard] if package not in unknown]
        found = self.chooser.candidates(shard, scouted, packages)
        judged = Findings(verdicts_file(self.job, shard), EPISODES)
        settled = settled_packages(self.job, shard, judged, packages)
        verdicts = {row["episode_id"]: self._as_needed(row) for row in judged.rows(settled)}
        self._known[shard] = {}
        for package in packages:
            is_judged, rows = package in settled, found.by_package.get(package.name, [])
            self._known[shard][package] = [
                Pick(shard, package, row["episode_id"], row["house"], row["success"], is_judged)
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
