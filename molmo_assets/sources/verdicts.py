"""Judges recordings on an executor, an episode to a task, so that a stuck decoder costs one episode."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import BadEpisode, FatalError, Reason
from molmo_assets.core.keys import Recording
from molmo_assets.core.progress import Progress
from molmo_assets.sources.base import Source
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.self_test import require_working_decoder
from molmo_assets.validation.verdicts import FileVerdicts, ScoutedFile, Verdict

EPISODE_TIMEOUT_S = 120.0
"""About a hundred times what the longest released episode takes."""
Judging = tuple[Recording, Verdict, Rules]
JudgeEach = Callable[..., Iterator[Verdict | TaskFailure]]
"""Like `judge_each`."""


def describe_files(source: Source, files: Iterable[Recording], rules: Rules, executor: Executor) -> list[FileVerdicts]:
    files = list(files)
    results = list(executor.map(partial(_describe, source, rules=rules), files, timeout_s=EPISODE_TIMEOUT_S))
    if any(isinstance(result, TaskFailure) for result in results):
        require_a_sound_worker(source, executor)
    return [
        lost_file(file, result) if isinstance(result, TaskFailure) else result
        for file, result in zip(files, results, strict=True)
    ]


def judge_each(
    source: Source, tasks: Sequence[Judging], executor: Executor, *, measured: bool
) -> Iterator[Verdict | TaskFailure]:
    return executor.map(partial(judge_one, source, measured=measured), tasks, timeout_s=EPISODE_TIMEOUT_S)


def judge_described(
    source: Source,
    described: list[FileVerdicts],
    rules: Rules,
    executor: Executor,
    progress: Progress,
    *,
    measured: bool = False,
    decoded: Container[str] = (),
    judge: JudgeEach = judge_each,
) -> Iterator[FileVerdicts]:
    """Advances `progress` by one for each episode. `decoded` are the ids of those whose pictures have passed before."""
    lighter = replace(rules, video="structure")
    tasks = [
        (each.file, verdict, lighter if verdict.key.id in decoded else rules)
        for each in described
        for verdict in each.episodes
        if verdict.valid
    ]
    results = judge(source, tasks, executor, measured=measured)
    for each in described:
        judged = []
        for verdict in each.episodes:
            result = next(results) if verdict.valid else verdict
            if isinstance(result, TaskFailure):
                require_a_sound_worker(source, executor, rules.decoder)
                result = verdict.rejected(each.file, lost_episode(result))
            judged.append(result)
            progress.advance()
        yield replace(each, episodes=tuple(judged))


def lost_file(file: Recording, lost: TaskFailure) -> FileVerdicts:
    return FileVerdicts(file, error=f"{file.label} cannot be read ({lost.cause}).", is_machine_fault=lost.killed)


def lost_episode(lost: TaskFailure) -> BadEpisode:
    if lost.killed:
        return BadEpisode(Reason.WORKER_KILLED, "its worker was killed twice. If memory is short, use fewer workers.")
    if lost.hung:
        return BadEpisode(Reason.DECODER_HUNG, f"decoding it hung twice ({lost.cause}).")
    return BadEpisode(Reason.DECODER_CRASHED, f"decoding it crashed twice ({lost.cause}).")


def require_a_sound_worker(source: Source, executor: Executor, decoder: str = "pyav") -> None:
    """For when a task was lost. A library that crashes on everything says nothing about the episode."""
    (result,) = executor.map(partial(_test_readers, source), [decoder], timeout_s=EPISODE_TIMEOUT_S)
    if isinstance(result, TaskFailure) and not result.killed:
        raise FatalError(
            f"A worker fails even on a sample that is known to be sound ({result.cause}), so your data is not at "
            "fault. `molmo-assets doctor` shows which library to install again."
        )


def scout_files(source: Source, files: Sequence[Recording], executor: Executor) -> Iterator[ScoutedFile | TaskFailure]:
    for result in executor.map(partial(_scout, source), files, timeout_s=10 * EPISODE_TIMEOUT_S):
        if isinstance(result, TaskFailure):
            require_a_sound_worker(source, executor)
        yield result


def _test_readers(source: Source, decoder: str) -> None:
    source.self_test()
    if decoder == "decord":  # Those for a GPU have a trial of their own.
        require_working_decoder(decoder)


def _scout(source: Source, file: Recording) -> ScoutedFile:
    source.self_test()
    return source.scout(file)


def _describe(source: Source, file: Recording, rules: Rules) -> FileVerdicts:
    source.self_test()
    return source.describe(file, rules)


def judge_one(source: Source, task: Judging, measured: bool) -> Verdict:
    file, verdict, rules = task
    _test_readers(source, rules.decoder)
    return source.judge(file, verdict, rules, measured=measured)
