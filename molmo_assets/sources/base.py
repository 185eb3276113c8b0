"""What a source of episodes offers. A plug-in writes `scan` and `read`; the pipeline calls the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import BaseModel

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason, UsageError, is_machine_fault
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.core.plugins import load_plugin
from molmo_assets.core.user_code import explaining_user_code
from molmo_assets.core.vectors import Vectors
from molmo_assets.recipe.settings import Settings, SourceSettings, options_of
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.sources.packages import Package
from molmo_assets.validation import checks
from molmo_assets.validation.checks import FOR_ANY_RECIPE, Rules
from molmo_assets.validation.self_test import require_working_decoder
from molmo_assets.validation.verdicts import FileVerdicts, ScoutedFile, Verdict, with_videos_checked

if TYPE_CHECKING:
    from molmo_assets.sources.repos import Repo

Terms = dict[str, str | None]
"""`licence` and `credit`."""
Rows = Sequence[Mapping[str, Any]]
"""For each step, the values by move group."""


@dataclass(frozen=True)
class Entry:
    """One episode of a folder. When one of its files changes, it is read again."""

    name: str
    """Unique, such as its path below the folder. `read` gets it as `ref.house`, and folder / name as `ref.path`."""
    files: Sequence[Path]
    split: str = "train"
    config: str | None = None
    """By default, the source's name."""
    part: int = 0
    size: int | None = None
    """Its share of `files` in bytes, if other entries have them too."""
    facts: object = None
    """What else it depends on, as JSON values. When they change, it is read again too."""
    shard: int | None = None
    """From a source whose entries have an order to keep. Others are spread over shards by their names."""


@dataclass(frozen=True)
class Remains:
    """As much of an episode as can be read, for its page. Invalid episodes are those that people most want to see."""

    cameras: Mapping[str, Camera]
    steps: int
    robot: str
    states: Mapping[str, Rows] = field(default_factory=dict)
    actions: Mapping[str, Rows] = field(default_factory=dict)


class Source(ABC):
    offers: ClassVar[frozenset[str]] = frozenset({"actions"})
    """Of `actions` and `poses`. An export that needs another is refused before any work."""
    lacks: ClassVar[frozenset[str]] = frozenset()
    """What it never has, of `depth`, `features`, actions and states. Asking for one is refused before any work too."""
    licence: ClassVar[str | None] = None
    credit: ClassVar[str | None] = None
    Options: ClassVar[type[BaseModel]] = Settings
    """A pydantic model of the recipe's `source.options`."""
    sought: ClassVar[str] = "episodes"
    usual_repo: ClassVar[str | None] = None

    def __init__(self, folder: Path, settings: SourceSettings, cameras: Cameras | None = None) -> None:
        self.folder, self.name = folder, settings.format
        self.options: Any = options_of(self.Options, settings.options, "source.options")
        self._cameras = cameras
        """The recipe's own."""
        self._outputs: frozenset[Path] = frozenset()

    @abstractmethod
    def scan(self) -> Iterable[Entry]:
        """All the episodes in `self.folder`. It should open no file."""

    @abstractmethod
    def read(self, ref: EpisodeRef) -> Episode:
        """Runs in a worker, and decodes no video. An OSError or a ValueError rejects the episode."""

    def entries(self, outputs: frozenset[Path]) -> Iterator[Entry]:
        """`outputs` are resolved folders that the recipe writes to, whose content must not come back as its source."""
        self._outputs = outputs
        with explaining_user_code(self.name, f"scanning {self.folder}"):
            inside = [each for each in outputs if not self.folder.resolve().is_relative_to(each)]
            for entry in self.scan():
                if not any(file.is_relative_to(folder) for file in entry.files[:1] for folder in inside):
                    yield entry

    def recordings(self, package: Package) -> list[Recording]:
        """Of an entry of the folder."""
        return [Recording(self.folder / package.path, package.config, package.split, package.part, package.path)]

    def recording(self, row: Mapping[str, Any]) -> Recording:
        """Of a row of the catalog."""
        return Recording(self.folder / (row["h5"] or ""), row["config"], row["split"], row["part"], row["house"])

    @property
    def repo(self) -> "Repo[Any]":
        """How it is fetched from the hub, if `offers` has `repo`."""
        raise UsageError(f"source.format: a {self.name} source is read from a `folder`, not from a repo.")

    @classmethod
    def archive(cls, row: Mapping[str, Any]) -> str | None:
        """For a row of the catalog or of an export: the repo's file in which its package is a byte range, if any."""
        return None

    def is_present(self, package: Package) -> bool:
        return True

    def episode(self, ref: EpisodeRef) -> Episode:
        with explaining_user_code(self.name, f"reading {ref.house}"):
            try:
                return self.read(ref)
            except (OSError, ValueError) as error:
                if is_machine_fault(error):
                    raise
                raise BadEpisode(Reason.SOURCE_UNREADABLE, f"it cannot be read ({error}).") from None

    def checked_episode(self, file: Recording, traj: int) -> Episode:
        """For a reader that has no verdicts, and checks the videos itself. Raises BadEpisode."""
        verdict = self.judge(file, Verdict(file.key(traj)), Rules(video=None), measured=False)
        if verdict.reason:
            raise BadEpisode(verdict.reason, str(verdict.detail).partition(": ")[2])
        return self.episode(verdict.key)

    def self_test(self) -> None:
        """Raises FatalError if sound data would be rejected."""
        require_working_decoder("pyav")

    def describe(self, file: Recording, rules: Rules) -> FileVerdicts:
        """Lists the episodes, and rejects those that the recording itself speaks against."""
        return FileVerdicts(file, (Verdict(file.key(0)),))

    def judge(self, file: Recording, verdict: Verdict, rules: Rules, *, measured: bool) -> Verdict:
        try:
            episode = self.episode(verdict.key)
            facts = episode.robot, episode.scene, episode.success, episode.video_length, len(episode)
            verdict = Verdict(verdict.key, *facts, cameras=tuple(episode.cameras))
            checks.check_length(episode.video_length, rules.min_steps)
            checks.check_steps(episode, {**episode.states, **episode.actions})
            checks.check_cameras(episode, cameras_for(rules.cameras, episode.robot))
            return with_videos_checked(verdict, episode, rules)
        except BadEpisode as why:
            return verdict.rejected(file, why)

    def scout(self, file: Recording) -> ScoutedFile:
        """All that can be known without a video, in a form that serves any recipe."""
        verdict = self.judge(file, Verdict(file.key(0)), FOR_ANY_RECIPE, measured=True)
        return ScoutedFile(FileVerdicts(file, (verdict,)), {0: None})

    def salvage(self, row: Mapping[str, Any]) -> tuple[Remains | None, list[str]]:
        """Also a sentence for each part that is lost."""
        try:
            episode = self.episode(self.recording(row).key(row["traj"]))
            states, actions = (
                {name: _by_group(each) for name, each in v.items()} for v in (episode.states, episode.actions)
            )
        except BadEpisode as why:
            return None, [why.sentence]
        return Remains(episode.cameras, episode.video_length, episode.robot, states, actions), []

    def terms(self, repo: str | None, names: Iterable[str]) -> Terms:
        """`names` are those of the chosen entries."""
        return {"licence": self.licence, "credit": self.credit}

    def binding_terms(self, repo: str | None) -> Terms | None:
        """Those that a recipe cannot replace."""
        return None


def source_class(source_format: str | None = None) -> type[Source]:
    """By default, that of a recipe which names none."""
    kind: type[Source] = load_plugin("sources", source_format or SourceSettings.model_fields["format"].default)
    return kind


def load_source(folder: Path, settings: SourceSettings, cameras: Cameras | None = None) -> Source:
    return source_class(settings.format)(folder, settings, cameras)


def _by_group(vectors: Vectors) -> Rows:
    groups = np.array([name.rpartition("_")[0] or name for name in vectors.names])
    return [{group: row[groups == group] for group in vectors.groups} for row in vectors.values]
