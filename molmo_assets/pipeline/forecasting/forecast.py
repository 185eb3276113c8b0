"""A run's bytes, requests, exports, disk and time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from molmo_assets.catalog.package_table import PackageTable, package_of
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.compute.limits import usable_workers
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.offline import needs_the_hub
from molmo_assets.pipeline.flight import shards_at_once
from molmo_assets.pipeline.forecasting.outlooks import Outlook, Survey
from molmo_assets.pipeline.forecasting.prospects import ONE_EPISODE, Prospect, by_shard
from molmo_assets.pipeline.forecasting.ranges import Range, mean_of
from molmo_assets.pipeline.forecasting.rates import SCOUTING_S, Rates
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.pipeline.selecting.sampling import PackageRef
from molmo_assets.pipeline.table import DOWNLOAD, VALIDATION
from molmo_assets.sources.packages import Package

_VALID_SHARE = Range(0.7, 1)
_INFLATION = Range(1, 1.6)
_HEADER_BYTES = 2 << 10
"""Between two neighbours of a shard that share a request."""
_INEXACT_SIZES = Range(0, 2)
_SCOUTING_REQUESTS, _SCOUTING_VARIATION = Range(1, 3), 0.5
_START_S, _SHARD_S = Range(1, 20), Range(0, 2)
_REQUEST_S = Range(0, 0.05)
"""A slow answer, shared among the connections."""


@dataclass
class Forecast:
    bytes: Range = field(default_factory=Range)
    hub_requests: Range = field(default_factory=Range)
    resolved: set[Shard] = field(default_factory=set)
    """Whose links `hub_requests` has counted. One link may serve both scouting and the download."""
    range_requests: Range = field(default_factory=Range)
    exports: dict[str, Range] = field(default_factory=dict)
    """Their sizes when the run has ended."""
    new_bytes: dict[Path, Range] = field(default_factory=dict)
    """By folder, what the run adds to it."""
    raw_bytes: Range = field(default_factory=Range)
    """Of the packages that are fetched, unpacked."""
    cpu_s: Range = field(default_factory=Range)
    shards: Range = field(default_factory=Range)
    seconds: Range = field(default_factory=Range)


def workers_of(job: Job) -> int:
    return job.recipe.compute.workers or usable_workers()


def forecast(job: Job, survey: Survey, plans: Mapping[Shard, ShardPlan], rates: Rates) -> Forecast:
    exports, found = job.recipe.exports, Forecast()
    found.exports = {export.name: Range() for export in exports}
    found.new_bytes = {job.home.export(job.recipe.name, export.name): Range() for export in exports}

    def convert(name: str, episode_bytes: Range, *, is_new: bool) -> None:
        size = episode_bytes * rates.exports[name].bytes
        found.exports[name] += size
        found.cpu_s += episode_bytes * rates.exports[name].cpu_s
        # Files of earlier settings are replaced, and may free as much.
        found.new_bytes[job.home.export(job.recipe.name, name)] += size * Range(is_new, 1)

    for shard, outlook in survey.outlooks.items():
        planned, wanted = plans[shard], [each for each in outlook.wanted if each not in survey.doubtful]
        if DOWNLOAD.name not in planned.done and not job.is_folder:
            _add_known_downloads(found, job, shard, job.download_log(shard).missing(wanted, job.fetched_cameras))
        found.shards += Range.exactly(bool(planned.pending))
        if VALIDATION.name not in planned.done:  # Another recipe may have judged them.
            found.cpu_s += (
                rates.validation_s * Range(0 if job.download_log(shard).folder.exists() else 1, 1) * _size(wanted)
            )
        due = [export for export in exports if export.shards_asset not in planned.done]
        episode_bytes = _episode_bytes(job, shard, outlook, wanted) if due and wanted else Range()
        for export in exports:
            if export in due:
                is_new = not planned.steps[export.shards_asset].file("outputs.json").exists()
                convert(export.name, episode_bytes, is_new=is_new)
            else:
                found.exports[export.name] += Range.exactly(planned.done[export.shards_asset].counts["bytes"])
    for prospect in survey.prospects:
        if not job.is_folder:
            _add_likely_downloads(found, job, prospect)
        found.cpu_s += prospect.bytes * rates.validation_s
        found.shards += Range(0, min(prospect.packages.most, len(job.listed)) * job.recipe.select.has_picks)
        for export in exports:
            convert(export.name, prospect.episode_bytes * _VALID_SHARE, is_new=True)
    largest_shard = max((_size(each.wanted + each.unknown) for each in survey.outlooks.values()), default=0)
    has_judged = any(VALIDATION.name in each.done for each in plans.values())
    _add_disk_and_time(found, job, rates, largest_shard, has_judged=has_judged)
    return found


def _size(packages: Sequence[Package]) -> int:
    return sum(package.size for package in packages)


def _episode_bytes(job: Job, shard: Shard, outlook: Outlook, wanted: Sequence[Package]) -> Range:
    """A package's bytes are shared among its episodes by their steps."""
    if not job.recipe.select.is_used:
        return _VALID_SHARE * _size(wanted)
    steps, chosen = Counter[str](), Counter[str]()
    table = PackageTable(job.paths.scouted_file(shard), SCOUTED).table
    for row in table.select(["part", "package", "episode_id", "steps"]).to_pylist():
        steps[package_of(row)] += row["steps"] or 1
        chosen[package_of(row)] += (row["steps"] or 1) * (row["episode_id"] in outlook.successes)
    shares = (
        Range.exactly(chosen[each.name] / steps[each.name]) if steps[each.name] else ONE_EPISODE for each in wanted
    )
    valid = Range(1, 1) if job.recipe.select.episodes else _VALID_SHARE
    return Range.sum(share * each.size for share, each in zip(shares, wanted, strict=True)) * valid


def _add_known_downloads(found: Forecast, job: Job, shard: Shard, missing: Sequence[Package]) -> None:
    found.raw_bytes += Range.exactly(sum(package.inflated_size for package in missing))
    if not needs_the_hub(job, shard, missing, job.fetched_cameras):
        return
    repo, size = job.source.repo, _size(missing)
    cost, heads = repo.cost(job.paths.manifest_file(shard), missing, []), (job.paths.prefixes() / shard.key).glob("*")
    if repo.has_exact_sizes:
        found.bytes += Range(max(0, size - sum(head.stat().st_size for head in heads)), size)
        found.bytes += Range(0, _HEADER_BYTES * (len(missing) - 1))
    else:
        found.bytes += _INEXACT_SIZES * size
        found.bytes += Range(0, repo.cost(job.paths.manifest_file(shard), [], missing).most_scouted_bytes)
    found.hub_requests += Range.exactly(cost.resolves)
    found.resolved.add(shard)
    found.range_requests += Range(cost.ranges, max(cost.ranges, len(missing)) * (1 if repo.has_exact_sizes else 4))


def _add_likely_downloads(found: Forecast, job: Job, prospect: Prospect) -> None:
    repo, recipe = job.source.repo, job.recipe
    (sure, sure_count), (perhaps, most_count) = (
        _to_scout(job, each) for each in (prospect.surely_scouted, prospect.perhaps_scouted)
    )
    sure_costs, costs = (
        [repo.cost(job.paths.manifest_file(shard), [], own) for shard, own in each.items()] for each in (sure, perhaps)
    )
    sizes = Range(*(sum(map(_size, each.values())) for each in (sure, perhaps)))
    scouted = Range(
        sum(each.least_scouted_bytes for each in sure_costs), sum(each.most_scouted_bytes for each in costs)
    )
    if seen := [(each.bytes_read, each.size) for each in prospect.sample if each.bytes_read]:
        share = sum(read for read, _ in seen) / sum(size for _, size in seen)
        likely = sizes * mean_of(share, _SCOUTING_VARIATION, len(seen), sure_count)
        scouted = likely.within(scouted)
    offered = by_shard(prospect.offered)
    cameras, size = job.fetched_cameras, sum(map(_size, offered.values()))

    def likely_of(absent: int) -> Range:
        return Range(max(0, prospect.bytes.least - size + absent), min(absent, prospect.bytes.most))

    missing = {shard: job.download_log(shard).missing(own, cameras) for shard, own in offered.items()}
    found.raw_bytes += likely_of(sum(map(_size, missing.values()))) * _INFLATION
    absent = sum(_size(own) for shard, own in missing.items() if needs_the_hub(job, shard, own, cameras))
    whole = likely_of(absent)
    # A download goes on from where scouting stopped, unless there was no room to keep those bytes.
    total = scouted + whole * (Range(1, 1) if repo.has_exact_sizes else _INEXACT_SIZES)
    least = max(scouted.least + whole.least * (1 - min(1, scouted.most / max(1, sizes.most))), whole.least)
    is_kept = repo.has_exact_sizes and not (recipe.disk_budget or recipe.select.balance)
    everything = absent + sum(_size(list(set(own) - set(offered.get(shard, ())))) for shard, own in perhaps.items())
    found.bytes += Range(min(least, total.least), min(total.most, everything) if is_kept else total.most)
    found.bytes += Range(0, _HEADER_BYTES * prospect.packages.most)
    resolves = sum(each.resolves for each in costs) + min(len(offered), prospect.packages.most) * (
        1 if repo.has_exact_sizes else 8
    )
    found.hub_requests += Range(sum(shard not in found.resolved for shard in sure), resolves)
    found.range_requests += Range(sure_count * repo.has_exact_sizes, most_count) * _SCOUTING_REQUESTS
    found.range_requests += Range(0, prospect.packages.most * (1 if repo.has_exact_sizes else 16))
    found.cpu_s += scouted * SCOUTING_S


def _to_scout(job: Job, package_refs: Sequence[PackageRef]) -> tuple[dict[Shard, list[Package]], int]:
    """Those that would be read from the hub, and their number."""
    due = {}
    for shard, own in by_shard(package_refs).items():
        file = job.paths.scouted_file(shard)
        unknown = PackageTable(file, SCOUTED).lacking(own) if file.exists() and not job.recipe.columns else own
        if needs_the_hub(job, shard, remote := job.download_log(shard).missing(unknown, cameras=()), ()):
            due[shard] = remote
    return due, sum(map(len, due.values()))


def _add_disk_and_time(found: Forecast, job: Job, rates: Rates, largest_shard: int, *, has_judged: bool) -> None:
    recipe = job.recipe
    if not job.is_folder:
        found.hub_requests += Range(1, 1)
        least_share = 1 if job.fetched_cameras is None else job.source.repo.least_recording_share
        raw = found.raw_bytes * Range(least_share, 1)
        if recipe.disk_budget and recipe.select.episodes and not recipe.keep_raw and raw.most > recipe.disk_budget:
            found.bytes += Range(0, found.raw_bytes.most)  # Those that do not fit are fetched twice.
        if not (recipe.keep_raw or recipe.select.episodes):
            raw = Range(0, min(raw.most, shards_at_once(recipe) * largest_shard * _INFLATION.most))
        elif has_judged and not recipe.keep_raw:  # A quota holds at once only what it has yet to judge.
            raw = Range(0, raw.most)
        found.new_bytes[job.store.raw] = raw.within(Range(0, recipe.disk_budget or raw.most))
        if job.prepares_trainer and not job.owns_raw:
            found.new_bytes[job.trainer_folder] = Range(0, found.raw_bytes.most / 2)
    link_s = found.bytes * Range(1 / rates.link.most, 1 / rates.link.least) + found.range_requests * _REQUEST_S
    compute_s = found.cpu_s * (1 / workers_of(job))
    # At best the two overlap fully, and at worst not at all.
    work_s = Range(max(link_s.least, compute_s.least), link_s.most + compute_s.most)
    found.seconds = _START_S + work_s + found.shards * _SHARD_S
