"""What packages that are not scouted yet will bring, by their sizes and by a fair sample of others."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from molmo_assets.catalog.package_table import PackageTable, package_of
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.forecasting.ranges import Range, by_chance, mean_of, share_of
from molmo_assets.pipeline.selecting.fair_sample import FIRST_ROUND, tries_its_filter
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.sampling import MOST_SCOUTED_AHEAD, PackageRef
from molmo_assets.sources.packages import Package

ONE_EPISODE = Range(1 / 20, 1)
"""Of the bytes of a package that has not been scouted."""
_INVALID_SHARE = 0.1
"""Of the episodes that pass scouting, so many may fail validation."""
_UNFILTERED_SHARE = Range(0.5, 1)
_EPISODE_VARIATION = 0.5


@dataclass(frozen=True)
class Observed:
    """A scouted package."""

    size: int
    episodes: int
    fitting: list[str]
    """The ids of those that the recipe would take."""
    bytes_read: int | None


@dataclass(frozen=True)
class Prospect:
    surely_scouted: Sequence[PackageRef]
    perhaps_scouted: Sequence[PackageRef]
    """With the sure ones."""
    offered: Sequence[PackageRef]
    """Those that may be fetched."""
    packages: Range
    bytes: Range
    """Of the packages that are fetched, whole."""
    episode_bytes: Range
    """The part of that which the chosen episodes take."""
    sample: Sequence[Observed] = field(default_factory=list)


def by_shard(package_refs: Iterable[PackageRef]) -> dict[Shard, list[Package]]:
    grouped = defaultdict(list)
    for shard, package in package_refs:
        grouped[shard].append(package)
    return grouped


def observe(job: Job, episode_filter: EpisodeFilter, package_refs: Sequence[PackageRef]) -> list[Observed]:
    """In their order. A package that is not scouted shows as empty."""
    seen = {}
    for shard, packages in by_shard(package_refs).items():
        scouted = PackageTable(job.paths.scouted_file(shard), SCOUTED)
        fitting = episode_filter.candidates(shard, scouted, packages).by_package
        episodes = Counter(map(package_of, scouted.table.select(["part", "package"]).to_pylist()))
        for each in packages:
            ids = [row["episode_id"] for row in fitting.get(each.name, ())]
            seen[each] = Observed(each.size, episodes[each.name], ids, scouted.notes.get(each.name, {}).get("read"))
    return [seen[package] for _, package in package_refs]


def by_filter(job: Job, unknown: Sequence[PackageRef], sample: Sequence[Observed]) -> Prospect:
    count = by_chance(_matching_share(job, sample) * len(unknown)).within(Range(0, len(unknown)))
    size, matched = _size_of(job, count, unknown, sample), [each for each in sample if each.fitting]
    taken = sum(each.size * len(each.fitting) / each.episodes for each in matched)
    share = share_of(len(matched) * taken / max(1, sum(each.size for each in matched)), len(matched))
    if not sample and job.recipe.select.where is None:
        share = _UNFILTERED_SHARE
    return Prospect(unknown, unknown, unknown, count, size, size * share, sample)


def by_quota(job: Job, rest: Sequence[PackageRef], sample: Sequence[Observed], missing: int, unjudged: int) -> Prospect:
    """It goes along `rest` for the `missing` episodes, and for those that take the place of invalid ones."""
    share, matched = _matching_share(job, sample), [each for each in sample if each.fitting]
    per_house = job.recipe.select.per_house
    most_each = min(per_house, 2 * max((len(each.fitting) for each in matched), default=per_house))
    beyond_one = sum(min(len(each.fitting), per_house) - 1 for each in matched) / max(1, most_each - 1)
    each_gives = Range(1, 1) + share_of(beyond_one, len(matched)) * (most_each - 1)
    wanted = Range(math.ceil(missing / each_gives.most), _with_replacements(missing, unjudged) / each_gives.least)
    # So many packages must be looked at to find that many that match.
    tries = by_chance(wanted) * Range(1 / share.most, 1 / max(share.least, 1e-9))
    reach = Range(max(tries.least, wanted.least), tries.most).within(Range(0, len(rest)))
    offered = rest[: math.ceil(reach.most)]
    available = by_chance(share * len(rest)).within(Range(0, len(rest)))
    count = Range(min(wanted.least, available.least), math.ceil(min(wanted.most, available.most)))
    size = _size_of(job, count, offered, sample)
    if matched:
        each_takes = statistics.fmean(each.size / each.episodes for each in matched)
        episode = mean_of(each_takes, _EPISODE_VARIATION, len(matched), missing)
    else:
        episode = ONE_EPISODE * statistics.fmean([each.size for _, each in offered] or [0]) * Range(1, 2)
    episodes = Range(min(missing, available.least * each_gives.least), missing)
    taken = (episodes * episode).within(Range(0, size.most))
    # Both the quota and the trial of its filter scout somewhat ahead.
    ahead = max(min(reach.most / 2, MOST_SCOUTED_AHEAD), FIRST_ROUND * tries_its_filter(job))
    perhaps = rest[: math.ceil(reach.most + ahead)]
    return Prospect(rest[: int(reach.least)], perhaps, offered, count, size, taken, sample)


def by_search(
    job: Job, unknown: Sequence[PackageRef], offered: Sequence[PackageRef], missing: int, unjudged: int
) -> Prospect:
    """For a balance or a list, whose episodes may be in any of `offered`. A list's search ends when it has all."""
    count = Range(0, min(len(offered), _with_replacements(0, unjudged) + missing))
    size = _bounds_of(count, offered)
    taken = _bounds_of(Range(0, missing), offered)
    return Prospect(() if job.recipe.select.from_ else unknown, unknown, offered, count, size, taken)


def _with_replacements(missing: int, unjudged: int) -> float:
    return missing + by_chance(Range(0, (missing + unjudged) * _INVALID_SHARE / (1 - _INVALID_SHARE))).most


def _matching_share(job: Job, sample: Sequence[Observed]) -> Range:
    """Of the packages."""
    share = share_of(matches := sum(bool(each.fitting) for each in sample), len(sample))
    if job.recipe.select.where is None and matches == len(sample):
        return replace(share, least=max(share.least, _UNFILTERED_SHARE.least))
    return share


def _bounds_of(count: Range, offered: Sequence[PackageRef]) -> Range:
    sizes = sorted(package.size for _, package in offered)
    return Range(sum(sizes[: int(count.least)]), sum(sizes[::-1][: math.ceil(count.most)]))


def _size_of(job: Job, count: Range, offered: Sequence[PackageRef], sample: Sequence[Observed]) -> Range:
    """Larger packages hold more episodes and so match more often. Only a sample can say by how much."""
    bounds, sizes = _bounds_of(count, offered), [package.size for _, package in offered]
    matched = [each.size for each in sample if each.fitting] if job.recipe.select.where else sizes
    if not (any(matched) and any(sizes)):
        return bounds
    sizes += (each.size for each in sample)
    mean = statistics.fmean(sizes)
    variation = math.sqrt(statistics.fmean((size - mean) ** 2 for size in sizes)) / mean
    least, most = (
        mean_of(statistics.fmean(matched), variation, len(matched), each) for each in (count.least, count.most)
    )
    return (count * Range(least.least, most.most)).within(bounds)
