"""Judges h5 files on an executor, an episode to a task, so that a stuck decoder costs one episode."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from molmo_assets.compute.executor import Executor, Lost
from molmo_assets.errors import BadEpisode, Reason
from molmo_assets.progress import Progress
from molmo_assets.quality.checks import Rules
from molmo_assets.quality.clips import describe_clip, judge_clip
from molmo_assets.quality.verdicts import FileVerdicts, Verdict, describe_file, judge_episode
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.layout import ClipFile

EPISODE_TIMEOUT_S = 120.0
"""About a hundred times what the longest released episode takes."""


def describe_files(files: Iterable[BatchFile], rules: Rules, executor: Executor) -> list[FileVerdicts]:
    files = list(files)
    results = executor.map(partial(_describe, rules=rules), files, timeout_s=EPISODE_TIMEOUT_S)
    return [
        lost_file(file, result) if isinstance(result, Lost) else result
        for file, result in zip(files, results, strict=True)
    ]


def judge_described(
    described: list[FileVerdicts], rules: Rules, executor: Executor, progress: Progress, *, measured: bool = False
) -> Iterator[FileVerdicts]:
    """Advances `progress` by one for each episode."""
    tasks = [(each.file, verdict, rules) for each in described for verdict in each.episodes if verdict.valid]
    results = executor.map(partial(_judge, measured=measured), tasks, timeout_s=EPISODE_TIMEOUT_S)
    for each in described:
        judged = []
        for verdict in each.episodes:
            result = next(results) if verdict.valid else verdict
            judged.append(verdict.rejected(each.file, lost_episode(result)) if isinstance(result, Lost) else result)
            progress.advance()
        yield replace(each, episodes=tuple(judged))


def lost_file(file: BatchFile, lost: Lost) -> FileVerdicts:
    return FileVerdicts(file, error=f"{file.label} cannot be read ({lost.cause}).", is_machine_fault=lost.killed)


def lost_episode(lost: Lost) -> BadEpisode:
    if lost.killed:
        return BadEpisode(Reason.WORKER_KILLED, "its worker was killed twice. If memory is short, use fewer workers.")
    if lost.hung:
        return BadEpisode(Reason.DECODER_HUNG, f"decoding it hung twice ({lost.cause}).")
    return BadEpisode(Reason.DECODER_CRASHED, f"decoding it crashed twice ({lost.cause}).")


def _describe(file: BatchFile, rules: Rules) -> FileVerdicts:
    return FileVerdicts(file, (describe_clip(file.clip),)) if isinstance(file, ClipFile) else describe_file(file, rules)


def _judge(task: tuple[BatchFile, Verdict, Rules], measured: bool) -> Verdict:
    file, verdict, rules = task
    if isinstance(file, ClipFile):
        return judge_clip(file.clip, rules)
    return judge_episode(file, verdict, rules, measured=measured)
