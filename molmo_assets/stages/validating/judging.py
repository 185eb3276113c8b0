"""Judges h5 files on an executor, an episode to a task, so that a stuck decoder costs one episode."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import partial

from molmo_assets.compute.executor import Executor, Lost
from molmo_assets.errors import BadEpisode, FatalError, Reason
from molmo_assets.progress import Progress
from molmo_assets.quality.checks import Rules
from molmo_assets.quality.clips import describe_clip, judge_clip
from molmo_assets.quality.self_test import require_working_decoder, require_working_readers
from molmo_assets.quality.verdicts import FileVerdicts, Verdict, describe_file, judge_episode
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.layout import ClipFile

EPISODE_TIMEOUT_S = 120.0
"""About a hundred times what the longest released episode takes."""


def describe_files(files: Iterable[BatchFile], rules: Rules, executor: Executor) -> list[FileVerdicts]:
    files = list(files)
    results = list(executor.map(partial(_describe, rules=rules), files, timeout_s=EPISODE_TIMEOUT_S))
    if any(isinstance(result, Lost) for result in results):
        require_a_sound_worker(executor)
    return [
        lost_file(file, result) if isinstance(result, Lost) else result
        for file, result in zip(files, results, strict=True)
    ]


def judge_described(
    described: list[FileVerdicts],
    rules: Rules,
    executor: Executor,
    progress: Progress,
    *,
    measured: bool = False,
    decoded: Container[str] = (),
) -> Iterator[FileVerdicts]:
    """Advances `progress` by one for each episode. `decoded` are the ids of those whose pictures have passed before."""
    lighter = replace(rules, video="structure")
    tasks = [
        (each.file, verdict, lighter if verdict.key.id in decoded else rules)
        for each in described
        for verdict in each.episodes
        if verdict.valid
    ]
    results = executor.map(partial(_judge, measured=measured), tasks, timeout_s=EPISODE_TIMEOUT_S)
    for each in described:
        judged = []
        for verdict in each.episodes:
            result = next(results) if verdict.valid else verdict
            if isinstance(result, Lost):
                require_a_sound_worker(executor, "decord" if rules.decoder == "decord" else "pyav")
                result = verdict.rejected(each.file, lost_episode(result))
            judged.append(result)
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


def require_a_sound_worker(executor: Executor, decoder: str = "pyav") -> None:
    """For when a task was lost. A library that crashes on everything says nothing about the episode."""
    (result,) = executor.map(_test_readers, [decoder], timeout_s=EPISODE_TIMEOUT_S)
    if isinstance(result, Lost) and not result.killed:
        raise FatalError(
            f"A worker fails even on a sample that is known to be sound ({result.cause}), so your data is not at "
            "fault. `molmo-assets doctor` shows which library to install again."
        )


def _test_readers(decoder: str) -> None:
    require_working_readers()
    require_working_decoder(decoder)


def _describe(file: BatchFile, rules: Rules) -> FileVerdicts:
    require_working_readers(of_radym=isinstance(file, ClipFile))
    return FileVerdicts(file, (describe_clip(file.clip),)) if isinstance(file, ClipFile) else describe_file(file, rules)


def _judge(task: tuple[BatchFile, Verdict, Rules], measured: bool) -> Verdict:
    file, verdict, rules = task
    require_working_readers(of_radym=isinstance(file, ClipFile))
    if rules.decoder == "decord":  # Those for a GPU have a trial of their own.
        require_working_decoder(rules.decoder)
    if isinstance(file, ClipFile):
        return judge_clip(file.clip, rules)
    return judge_episode(file, verdict, rules, measured=measured)
