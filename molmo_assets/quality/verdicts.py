"""Runs the checks on an h5 file's episodes, and describes each whether it passes or not."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from molmo_assets.episode import Scene
from molmo_assets.errors import BadEpisode, Reason
from molmo_assets.keys import EpisodeKey
from molmo_assets.quality import checks
from molmo_assets.quality.checks import Rules
from molmo_assets.quality.measures import Measures, measure
from molmo_assets.recipe.values import cameras_for
from molmo_assets.source.h5 import Batch, Trajectory, open_batch
from molmo_assets.source.layout import BatchFile

_T = TypeVar("_T")


@dataclass(frozen=True)
class Verdict:
    key: EpisodeKey
    robot: str | None = None
    scene: Scene = Scene()  # noqa: RUF009 (frozen)
    success: bool | None = None
    steps: int | None = None
    cameras: tuple[str, ...] = ()
    lacks_video_names: bool = False
    lacks_image_points: bool = False
    reason: Reason | None = None
    detail: str | None = None
    depth_fault: str | None = None
    measures: Measures = Measures()  # noqa: RUF009 (frozen)

    @property
    def valid(self) -> bool:
        return self.reason is None

    def rejected(self, file: BatchFile, why: BadEpisode) -> "Verdict":
        if not self.valid:
            return self
        return replace(self, reason=why.reason, detail=file.about(self.key.traj, why.sentence))


@dataclass(frozen=True)
class FileVerdicts:
    file: BatchFile
    episodes: tuple[Verdict, ...] = ()
    error: str | None = None
    """Why the file as a whole cannot be read."""
    is_machine_fault: bool = False
    """Whether that is a matter of permissions or the like, which says nothing about the data."""

    @property
    def mask(self) -> list[bool]:
        return [episode.valid for episode in self.episodes]


def describe_file(file: BatchFile, rules: Rules) -> FileVerdicts:
    """Lists the episodes, and rejects those that the file itself speaks against."""
    try:
        with open_batch(file) as batch:
            return FileVerdicts(file, _describe_batch(batch, rules))
    except (BadEpisode, OSError) as error:
        return unreadable(file, error)


def unreadable(file: BatchFile, error: BadEpisode | OSError) -> FileVerdicts:
    if isinstance(error, BadEpisode):
        return FileVerdicts(file, error=error.sentence)
    cause = f"{file.label} cannot be opened ({os.strerror(error.errno or 0)}). Check its permissions."
    return FileVerdicts(file, error=cause, is_machine_fault=True)


def _describe_batch(batch: Batch, rules: Rules) -> tuple[Verdict, ...]:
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


def judge_episode(file: BatchFile, verdict: Verdict, rules: Rules, *, measured: bool = False) -> Verdict:
    try:
        with open_batch(file) as batch:
            if rules.trusted_masks == "all" and rules.is_covered_by(batch.decoded_cameras(), verdict.robot):
                rules = replace(rules, video="structure")
            return _judge(batch.trajectory(verdict.key.traj), verdict, rules, measured)
    except BadEpisode as why:
        return verdict.rejected(file, why)


def _judge(trajectory: Trajectory, verdict: Verdict, rules: Rules, measured: bool) -> Verdict:
    try:
        episode = trajectory.episode()
        checks.check_rows(episode, rules.min_steps)
        if measured:
            verdict = replace(verdict, measures=measure(episode))
        checks.check_cameras(episode, cameras_for(rules.cameras, episode.robot))
        if rules.visibility:
            if (points := trajectory.first_sightings()) is None:
                verdict = replace(verdict, lacks_image_points=True)
            else:
                checks.check_visibility(points, rules.visibility)
        if rules.video:
            checks.check_videos(episode, rules)
            verdict = with_depth_checked(verdict, lambda: checks.check_depth_videos(episode, rules), rules)
    except BadEpisode as why:
        return verdict.rejected(trajectory.file, why)
    return verdict


def with_depth_checked(verdict: Verdict, check: Callable[[], None], rules: Rules) -> Verdict:
    try:
        check()
    except BadEpisode as why:
        if rules.requires_depth:
            raise
        return replace(verdict, depth_fault=why.sentence)
    return verdict


def _describe(trajectory: Trajectory) -> Verdict:
    cameras = _if_readable(lambda: trajectory.camera_names) or []
    named = _if_readable(lambda: trajectory.stored_video_names) or {}
    return Verdict(
        trajectory.key,
        robot=_if_readable(lambda: trajectory.robot),
        scene=_if_readable(lambda: trajectory.scene) or Scene(),
        success=_if_readable(lambda: trajectory.success),
        steps=_if_readable(lambda: trajectory.steps),
        cameras=tuple(cameras),
        lacks_video_names=any(camera not in named for camera in cameras),
    )


def _if_readable(read: Callable[[], _T]) -> _T | None:
    try:
        return read()
    except BadEpisode:
        return None
