"""LeRobot data sets, v3.0 and v2.1. Shards write video and unnumbered rows; `finish` numbers them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import UsageError
from molmo_assets.formats.base import Check, Finished, Format, Group, Pack, Sample
from molmo_assets.formats.lerobot import checking, groot, numbering, shards
from molmo_assets.formats.scratch import Scratch
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import ExportedEpisode, FrameCache


class LeRobot(Format):
    needs = frozenset({"actions"})
    keys = frozenset({"depth", "video", "version", "preset"})
    one_fps = True
    scanned = ("chunk-*/*.parquet",)
    conventions: ClassVar = {
        "frames": "an episode has the frames that have an action; its video also holds the two after, unreferenced",
        "fps": "the true rate, rounded; video is stamped to match, and step_ms in the episodes' metadata is exact",
        "image_stats": "of each video's keyframes",
        "generation": "rises whenever episodes are renumbered, which only a removal does",
    }

    def __init__(self, settings: Export) -> None:
        super().__init__(settings)
        self.version = settings.version or ("2.1" if settings.preset else "3.0")
        if settings.preset and self.version != "2.1":
            raise UsageError("version: GR00T reads version 2.1. Remove the key.")
        if settings.depth and self.version != "3.0":
            raise UsageError("depth: LeRobot has depth only in version 3.0. Remove the key.")

    @property
    def decodes(self) -> bool:
        return super().decodes or bool(self.settings.preset)

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        if not self._is_droid(episode.robot):
            return super().prepare(episode, cameras, frame_cache)
        if self.settings.changed().keys() & {"action", "state"}:
            raise UsageError("`preset: groot` sets Franka's action and state itself. Remove those keys.")
        exported = super().prepare(episode, cameras or groot.usual_cameras(list(episode.cameras)), frame_cache)
        views = [
            self.view(episode, view.camera, frame_cache, self.settings.resize or groot.SIZE) for view in exported.views
        ]
        state, action = groot.droid_vectors(exported)
        return replace(exported, views=views, state=state, action=action)

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        cameras = [view.camera.name for view in exported.views]
        names = groot.view_names(cameras) if self._is_droid(exported.episode.robot) else cameras
        return [shards.convert(exported, names, self.settings, scratch)]

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        return shards.pack(samples, folder, stem, joined=self.version == "3.0")

    def finish(self, group: Group) -> Finished:
        return numbering.finish(group, self.version, with_modality=bool(self.settings.preset))

    def opening_code(self, folder: Path) -> str:
        module = "lerobot.datasets.lerobot_dataset"
        return f"from {module} import LeRobotDataset; data = LeRobotDataset('local/data', root={str(folder)!r})"

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]]) -> Iterator[Check]:
        return checking.checks(folder, episodes, self.settings.frame_stride)

    def _is_droid(self, robot: str) -> bool:
        return self.settings.preset == "groot" and robot == "franka"
