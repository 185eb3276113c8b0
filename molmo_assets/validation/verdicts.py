"""What validation and scouting find, about an episode and about a recording."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from molmo_assets.core.episode import Episode, Scene
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.validation import checks
from molmo_assets.validation.checks import Rules


@dataclass(frozen=True)
class Measures:
    idle_share: float | None = None
    max_joint_jump: float | None = None
    path_length: float | None = None
    content_hash: str | None = None


@dataclass(frozen=True)
class Verdict:
    key: EpisodeRef
    robot: str | None = None
    scene: Scene = Scene()  # noqa: RUF009 (frozen)
    success: bool | None = None
    steps: int | None = None
    """The length of its videos."""
    frames: int | None = None
    """Its training steps."""
    cameras: tuple[str, ...] = ()
    lacks_video_names: bool = False
    lacks_image_points: bool = False
    reason: Reason | None = None
    detail: str | None = None
    depth_fault: str | None = None
    measures: Measures = Measures()

    @property
    def valid(self) -> bool:
        return self.reason is None

    def rejected(self, file: Recording, why: BadEpisode) -> "Verdict":
        if not self.valid:
            return self
        return replace(self, reason=why.reason, detail=file.about(self.key.traj, why.sentence))


@dataclass(frozen=True)
class FileVerdicts:
    file: Recording
    episodes: tuple[Verdict, ...] = ()
    error: str | None = None
    """Why the file as a whole cannot be read."""
    is_machine_fault: bool = False
    """Whether that is a matter of permissions or the like, which says nothing about the data."""

    @property
    def mask(self) -> list[bool]:
        return [episode.valid for episode in self.episodes]


def unreadable(file: Recording, error: BadEpisode | OSError) -> FileVerdicts:
    if isinstance(error, BadEpisode):
        return FileVerdicts(file, error=error.sentence)
    cause = f"{file.label} cannot be opened ({os.strerror(error.errno or 0)}). Check its permissions."
    return FileVerdicts(file, error=cause, is_machine_fault=True)


def with_depth_checked(verdict: Verdict, check: Callable[[], None], rules: Rules) -> Verdict:
    try:
        check()
    except BadEpisode as why:
        if rules.requires_depth:
            raise
        return replace(verdict, depth_fault=why.sentence)
    return verdict


@dataclass(frozen=True)
class ScoutedFile:
    verdicts: FileVerdicts
    """An episode that passes here has not had its videos checked."""
    sightings: dict[int, dict[str, dict[str, int]] | None] = field(default_factory=dict)
    """By trajectory: how many points of each object show in each camera's first frame."""
    counted: list[bool] | None = None
    """For each episode, whether the release's list of commercial episodes counts it; None if that is unknown."""


def with_videos_checked(verdict: Verdict, episode: Episode, rules: Rules) -> Verdict:
    if not rules.video:
        return verdict
    checks.check_videos(episode, rules)
    return with_depth_checked(verdict, lambda: checks.check_depth_videos(episode, rules), rules)
