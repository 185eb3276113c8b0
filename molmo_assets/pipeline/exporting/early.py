"""Converts episodes while they are validated, so that one decode serves both.

A video that a conversion has decoded to its end, as strictly as validation would, is not scanned again. Whatever goes
wrong in a conversion is dropped here, and is met again by the export's own stage. So no verdict depends on an export.
"""

import secrets
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, Reason
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.registry import load_format
from molmo_assets.pipeline.exporting.export import EarlyResults, SharedDecode, conversion_for
from molmo_assets.pipeline.exporting.owned_files import scratch_folder
from molmo_assets.pipeline.exporting.tasks import Conversion, Converted, convert_episode
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.listing import chosen_episodes
from molmo_assets.pipeline.planning import is_blocked, shard_steps
from molmo_assets.pipeline.validating import validate_shard
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.base import Source
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S, Judging, judge_each, judge_one
from molmo_assets.transforms.views import FrameCache
from molmo_assets.validation.verdicts import Verdict
from molmo_assets.video.types import Clip

_Results = Sequence[Converted | MolmoAssetsError]


def validate_and_convert(context: Context, shard: Shard, shared_decode: SharedDecode) -> Receipt:
    """The conversions wait in `shared_decode`, for the exports' stages."""
    job, steps = context.job, shard_steps(context.job, shard)
    early = {
        steps[each.shards_asset]: (each, EarlyResults(scratch_folder(job, each, shard) / secrets.token_hex(4)))
        for each in _sharing_exports(job, shared_decode.exports)
        if not steps[each.shards_asset].receipt()
    }
    if not early:
        return validate_shard(context, shard)
    with ExitStack() as unless_wanted:
        for _, results in early.values():
            unless_wanted.callback(results.discard)
        receipt = validate_shard(context, shard, partial(_judge_each, job, shard, list(early.values())))
        if not is_blocked(job, receipt):
            shared_decode.early |= {step: results for step, (_, results) in early.items()}
            unless_wanted.pop_all()
        return receipt


def _sharing_exports(job: Job, exports: Sequence[Export]) -> list[Export]:
    """Users' code is promised valid episodes, and a GPU is asked for by stage."""
    decoding = [each for each in exports if load_format(each).decodes]
    is_ours = all(each.format in BUILT_IN["formats"] for each in decoding) and all(
        each.reference in BUILT_IN["transforms"].values() for each in job.fingerprints.transform_code
    )
    is_on_cpu = job.recipe.compute.decoder in ("auto", "pyav") and not any(each.latents for each in decoding)
    return decoding if is_ours and is_on_cpu and job.recipe.validation.video != "structure" else []


def _judge_each(
    job: Job,
    shard: Shard,
    early: Sequence[tuple[Export, EarlyResults]],
    source: Source,
    tasks: Sequence[Judging],
    executor: Executor,
    *,
    measured: bool,
) -> Iterator[Verdict | TaskFailure]:
    chosen, targets = chosen_episodes(job, shard), [(export, results.folder) for export, results in early]
    conversions = (
        conversion_for(job, verdict.key, targets) if chosen is None or verdict.key.id in chosen else None
        for _, verdict, _ in tasks
    )
    work = partial(_judge_and_convert, source, measured=measured)
    outcomes = executor.map(work, zip(tasks, conversions, strict=True), timeout_s=3 * EPISODE_TIMEOUT_S)
    for task, outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, TaskFailure):  # The fault may be the conversion's.
            (alone,) = judge_each(source, [task], executor, measured=measured)
        verdict, converted = (alone, ()) if isinstance(outcome, TaskFailure) else outcome
        for (_, results), result in zip_longest(early, converted):
            results.by_episode.pop(task[1].key.id, None)  # Its package may have been fetched again.
            if isinstance(result, Converted) or (
                isinstance(result, BadEpisode) and result.reason != Reason.VIDEO_DAMAGED
            ):
                results.by_episode[task[1].key.id] = result
        yield verdict


def _judge_and_convert(
    source: Source, task: tuple[Judging, Conversion | None], *, measured: bool
) -> tuple[Verdict, _Results]:
    (file, verdict, rules), conversion = task
    results: list[Converted | MolmoAssetsError] = []

    @cache
    def convert() -> Container[Clip]:
        if conversion is None:
            return ()
        frame_cache = FrameCache(is_shared=len(conversion.exports) > 1, is_strict=True)
        with suppress(Exception):
            for _, folder in conversion.exports:
                folder.mkdir(parents=True, exist_ok=True)
            results.extend(convert_episode(conversion, frame_cache))
        return frame_cache.decoded

    return judge_one(source, (file, verdict, replace(rules, decode_first=convert)), measured=measured), results
