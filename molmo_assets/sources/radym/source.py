"""A Radym collection as a source."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.keys import EXPORT_FILE, EpisodeRef, Recording
from molmo_assets.core.robots import UNKNOWN_ROBOT
from molmo_assets.io.export_file import read_description
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.base import Entry, Remains, Source, Terms
from molmo_assets.sources.packages import Package
from molmo_assets.sources.radym.checks import describe_clip, judge_clip, outline_clip, require_working_pictures
from molmo_assets.sources.radym.episodes import read_clip
from molmo_assets.sources.radym.layout import clip_at, find_clips
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.verdicts import FileVerdicts, ScoutedFile, Verdict

_FOLDERS_BELOW_A_SPLIT = 3  # A group, views, and one view.


class RadymClips(Source):
    offers = frozenset({"poses"})
    sought = "Radym clips such as views/0/rgb/<key>.mp4"

    def scan(self) -> Iterator[Entry]:
        return (
            Entry(clip.name, clip.files(), clip.episode_key.split) for clip in find_clips(self.folder, self._outputs)
        )

    def read(self, ref: EpisodeRef) -> Episode:
        """A clip's other views may be broken, so they are not opened."""
        return read_clip(clip_at(self.folder, ref.house), cameras_for(self._cameras, UNKNOWN_ROBOT))

    def is_present(self, package: Package) -> bool:
        return bool(clip_at(self.folder, package.path).files())

    def self_test(self) -> None:
        super().self_test()
        require_working_pictures()

    def describe(self, file: Recording, rules: Rules) -> FileVerdicts:
        return FileVerdicts(file, (describe_clip(clip_at(self.folder, file.house)),))

    def judge(self, file: Recording, verdict: Verdict, rules: Rules, *, measured: bool) -> Verdict:
        return judge_clip(clip_at(self.folder, file.house), rules)

    def scout(self, file: Recording) -> ScoutedFile:
        return ScoutedFile(FileVerdicts(file, (outline_clip(clip_at(self.folder, file.house)),)), {0: None})

    def salvage(self, row: Mapping[str, Any]) -> tuple[Remains | None, list[str]]:
        clip = clip_at(self.folder, row["house"])
        return Remains(
            {name: Camera(name, clip.path(name, "rgb")) for name in clip.views}, row["steps"] or 0, row["robot"]
        ), []

    def terms(self, repo: str | None, names: Iterable[str]) -> Terms:
        """Those of the export that it is, if it is one of ours."""
        below = (file.parent for file in sorted(self.folder.glob(f"*/{EXPORT_FILE}")))
        around = self.folder, *self.folder.parents[:_FOLDERS_BELOW_A_SPLIT], *below
        stated = next(filter(None, map(read_description, around)), {})
        return {key: value if isinstance(value := stated.get(key), str) else None for key in ("licence", "credit")}
