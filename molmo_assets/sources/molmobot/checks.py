"""The checks on an h5 file's episodes, each of which is described whether it passes or not."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from molmo_assets.core.episode import Scene
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.molmobot.h5 import Batch, Trajectory, open_batch
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.sources.molmobot.log import Log, action_count
from molmo_assets.sources.molmobot.measures import measure
from molmo_assets.sources.molmobot.vectors import by_group, episode_of, joint_positions
from molmo_assets.validation import checks
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.verdicts import FileVerdicts, Verdict, unreadable, with_videos_checked


def check_rows(log: Log, min_steps: int) -> None:
    checks.check_length(log.steps, min_steps)
    check_numbers(log)
    check_no_empty_action(log)


def check_numbers(log: Log) -> None:
    joint_positions(log)
    by_group(log.qvel, "obs/agent/qvel")
    for key in log.stored_actions:
        by_group(log.actions(key), f"actions/{key}")


def check_no_empty_action(log: Log) -> None:
    for key in log.stored_actions:
        rows = log.actions(key)
        # joint_pos_rel leaves grippers out, and a key that a policy never fills is merely unused.
        may_be_empty = key == "joint_pos_rel" or (key != "joint_pos" and not any(rows))
        if not may_be_empty and not all(rows):
            raise BadEpisode(Reason.EMPTY_ACTION, f"actions/{key} is empty at row {rows.index({}) + 1}.")


_T = TypeVar("_T")


def describe_file(file: BatchFile, rules: Rules) -> FileVerdicts:
    """Lists the episodes, and rejects those that the file itself speaks against."""
    try:
        with open_batch(file) as batch:
            return FileVerdicts(file, describe_batch(batch, rules))
    except (BadEpisode, OSError) as error:
        return unreadable(file, error)


def describe_batch(batch: Batch, rules: Rules) -> tuple[Verdict, ...]:
    numbers = batch.trajectories()
    own = None if rules.trusted_masks == "shipped" else batch.own_mask()
    shipped = None if rules.ignore_shipped_mask or own is not None else batch.shipped_mask()
    verdicts = []
    for traj in numbers:
        verdict = Verdict(batch.file.key(traj))
        try:
            verdict = _describe(batch.trajectory(traj))
            if numbers[-1] != len(numbers) - 1:
                raise BadEpisode(Reason.TRAJECTORY_NUMBERING, "the file's trajectory numbers have a gap.")
            if shipped is not None and len(shipped) != len(numbers):
                sizes = f"{len(shipped)} entries for {len(numbers)} trajectories"
                raise BadEpisode(Reason.SHIPPED_MASK, f"the file's shipped mask has {sizes}.")
            if shipped is not None and not shipped[traj]:
                raise BadEpisode(Reason.SHIPPED_MASK, "the mask that came with the file rejects it.")
            if own is not None and not (traj < len(own) and own[traj]):
                raise BadEpisode(Reason.EXISTING_MASK, "the file's existing mask rejects it.")
        except BadEpisode as why:
            verdict = verdict.rejected(batch.file, why)
        verdicts.append(verdict)
    return tuple(verdicts)


def _describe(trajectory: Trajectory) -> Verdict:
    cameras = _if_readable(lambda: trajectory.camera_names) or []
    named = _if_readable(lambda: trajectory.stored_video_names) or {}
    return Verdict(
        trajectory.key,
        robot=_if_readable(lambda: trajectory.robot),
        scene=_if_readable(lambda: trajectory.scene) or Scene(),
        success=_if_readable(lambda: trajectory.success),
        steps=(steps := _if_readable(lambda: trajectory.steps)),
        frames=steps and action_count(steps),
        cameras=tuple(cameras),
        lacks_video_names=any(camera not in named for camera in cameras),
    )


def _if_readable(read: Callable[[], _T]) -> _T | None:
    try:
        return read()
    except BadEpisode:
        return None


def judge_episode(file: BatchFile, verdict: Verdict, rules: Rules, *, measured: bool = False) -> Verdict:
    try:
        with open_batch(file) as batch:
            if rules.trusted_masks == "all" and rules.is_covered_by(batch.decoded_cameras(), verdict.robot):
                rules = replace(rules, video="structure")
            trajectory = batch.trajectory(verdict.key.traj)
            log = checked_log(trajectory, rules)
            if measured:
                verdict = replace(verdict, measures=measure(log))
            checks.check_cameras(episode := episode_of(log), cameras_for(rules.cameras, log.robot))
            if rules.visibility and (points := trajectory.visibility_counts()) is not None:
                checks.check_visibility(points, rules.visibility)
            elif rules.visibility:
                verdict = replace(verdict, lacks_image_points=True)
            return with_videos_checked(verdict, episode, rules)
    except BadEpisode as why:
        return verdict.rejected(file, why)


def checked_log(trajectory: Trajectory, rules: Rules, video_exists: Callable[[Path], bool] = Path.is_file) -> Log:
    check_rows(log := trajectory.log(video_exists), rules.min_steps)
    return log
