"""`plan --sample`: scouts a fair sample, and takes a few of its episodes through validation and every export."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from molmo_assets.compute.executor import TaskFailure
from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.core.keys import Recording
from molmo_assets.formats.base import Sample
from molmo_assets.pipeline.exporting.export import CONVERSION_TIMEOUT_S
from molmo_assets.pipeline.exporting.tasks import Conversion, Packing, convert_episode, pack_samples
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.forecasting.prospects import Observed, observe
from molmo_assets.pipeline.forecasting.ranges import Range, share_of
from molmo_assets.pipeline.forecasting.rates import ExportRate, Rates, assumed_rates
from molmo_assets.pipeline.selecting.fair_sample import scout_across, worth_scouting
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.hints import values_that_exist
from molmo_assets.pipeline.selecting.sampling import PackageRef, in_fair_order
from molmo_assets.pipeline.validating import rules_of
from molmo_assets.recipe.settings import Export
from molmo_assets.validation.checks import Rules

_PACKAGES_TRIED = 4
_VALIDATION = "validation_mask"
"""No export may have this name."""
_SIZE_DOUBT, _TIME_DOUBT = 2.5, 3
"""By what factor the mean may lie beyond a single episode. It shrinks with more."""
_LINK_DOUBT = Range(0.5, 4)
"""A short trial, with few connections, tends to be slower than a run."""


@dataclass(frozen=True)
class Trial:
    rates: Rates
    summary: dict[str, object]
    warnings: list[str]


def try_a_sample(context: Context, count: int) -> Trial:
    """Of each split, as a quota is. What it scouts is kept for every recipe, and the rest is thrown away."""
    job, episode_filter = context.job, EpisodeFilter(context.job)
    order = in_fair_order(job, worth_scouting(job, episode_filter))
    splits = sorted({shard.split for shard in job.listed})
    refs = in_fair_order(
        job, (each for split in splits for each in islice((ref for ref in order if ref[0].split == split), count))
    )
    began = time.perf_counter()
    if errors := scout_across(context, refs, episode_filter, keeps_heads=False):
        raise context.failure(errors)
    speeds = [context.bytes_read / (time.perf_counter() - began)]
    sample = observe(job, episode_filter, refs)
    matched = [(ref, each) for ref, each in zip(refs, sample, strict=True) if each.fitting]
    rates = assumed_rates(job.recipe)
    job.home.state.mkdir(parents=True, exist_ok=True)
    with (
        explaining_os_errors(job.home.state),
        tempfile.TemporaryDirectory(prefix=".trial-", dir=job.home.state) as scratch,
    ):
        tried, before, began = matched[:_PACKAGES_TRIED], context.bytes_read, time.perf_counter()
        with ThreadPoolExecutor(_PACKAGES_TRIED) as pool:
            files = list(pool.map(partial(_recordings, context, Path(scratch)), (ref for ref, _ in tried)))
        speeds.append((context.bytes_read - before) / (time.perf_counter() - began))
        rates, warnings = _measured(context, rates, [each for _, each in tried], files, Path(scratch))
    if max(speeds):
        rates = replace(rates, link=_LINK_DOUBT * max(speeds), is_link_measured=True)
    episodes, fitting = sum(each.episodes for each in sample), sum(len(each.fitting) for each in sample)
    if episodes and not fitting and job.recipe.select.where:
        warnings.append(f"None of the sample's {episodes:,} episodes would be taken.{values_that_exist(job)}")
    share = share_of(len(matched), len(sample))
    summary = {
        "packages": len(sample),
        "episodes": episodes,
        "matching_packages": len(matched),
        "matching_episodes": fitting,
        "share_of_packages": [share.least, share.most],
        "bytes_fetched": context.bytes_read,
    }
    return Trial(rates, dict(summary), warnings)


def _recordings(context: Context, scratch: Path, package_ref: PackageRef) -> Sequence[Recording]:
    job, (shard, package) = context.job, package_ref
    if job.is_folder:
        return job.source.recordings(package)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    job.source.repo.unpack(context.remote(shard), package, folder)
    return job.source.repo.unpacked(folder, package)


def _measured(
    context: Context, rates: Rates, sample: Sequence[Observed], files: Sequence[Sequence[Recording]], scratch: Path
) -> tuple[Rates, list[str]]:
    """On this machine's CPU. Latents would need their models, so such an export stays as assumed."""
    job, recipe = context.job, context.job.recipe
    exports = [(each, scratch / "exports" / each.name) for each in recipe.exports if not each.latents]
    shared = recipe.cameras, scratch / "cache", "auto", recipe.source.robot
    # The worker finds the episode, and puts it in the place of this key.
    tasks = [
        (own, each, Conversion(job.source, own[0].key(0), exports, *shared, job.fingerprints.transform_code))
        for own, each in zip(files, sample, strict=True)
    ]
    context.progress.begin("try", len(tasks), "episodes")
    seen: dict[str, list[tuple[float, float]]] = defaultdict(list)
    problems: dict[str, str] = {}
    for result in context.executor.map(
        partial(_try, replace(rules_of(job), decoder="auto")), tasks, timeout_s=CONVERSION_TIMEOUT_S
    ):
        for name, cost in () if isinstance(result, TaskFailure) else result.items():
            if isinstance(cost, MolmoAssetsError):
                problems[name] = f"Export '{name}' takes none of the episodes that were tried: {cost}"
            else:
                seen[name].append(cost)
        context.progress.advance()
    measured = {name: _rate_of(own) for name, own in seen.items()}
    validation_s = measured.pop(_VALIDATION).cpu_s if _VALIDATION in measured else rates.validation_s
    warnings = [problem for name, problem in problems.items() if name not in seen]
    return replace(rates, exports=rates.exports | measured, validation_s=validation_s), warnings


def _rate_of(seen: Sequence[tuple[float, float]]) -> ExportRate:
    sizes, times = (Range(min(each), max(each)) for each in zip(*seen, strict=True))
    power = len(seen) ** -0.5
    return ExportRate(sizes.widened(_SIZE_DOUBT**power), times.widened(_TIME_DOUBT**power), is_measured=True)


def _try(
    rules: Rules, task: tuple[Sequence[Recording], Observed, Conversion]
) -> dict[str, tuple[float, float] | MolmoAssetsError]:
    """By export, the bytes and CPU-seconds for each byte of the package's first valid episode that fits."""
    files, package, conversion = task
    source = conversion.source
    described = [(file, verdict) for file in files for verdict in source.describe(file, rules).episodes]
    for file, verdict in (each for each in described if each[1].key.id in package.fitting):
        source.self_test()
        began = time.process_time()
        if source.judge(file, verdict, rules, measured=True).valid:
            break
    else:
        return {}
    steps = sum(each.steps or 0 for _, each in described)
    size = package.size * (verdict.steps / steps if verdict.steps else 1 / len(described))
    costs: dict[str, tuple[float, float] | MolmoAssetsError] = {_VALIDATION: (0, (time.process_time() - began) / size)}
    for export, folder in conversion.exports:
        (folder := folder / verdict.key.id).mkdir(parents=True)
        began = time.process_time()
        (result,) = convert_episode(replace(conversion, ref=verdict.key, exports=[(export, folder)]))
        if isinstance(result, MolmoAssetsError):
            costs[export.name] = result
        else:
            written = sum(_packed_bytes(export, result.samples, folder / "pack"))
            costs[export.name] = written / size, (time.process_time() - began) / size
        shutil.rmtree(folder)
    return costs


def _packed_bytes(export: Export, samples: Sequence[Sample], folder: Path) -> Iterator[int]:
    for bucket in {sample.bucket for sample in samples}:
        packed = pack_samples(Packing(export, [each for each in samples if each.bucket == bucket], "trial", folder))
        yield from (checksum["bytes"] for _, checksum in packed.files.values())
