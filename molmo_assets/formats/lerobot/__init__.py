"""LeRobot data sets, v3.0 and v2.1. Shards write video and unnumbered rows; `finish` numbers them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from molmo_assets.core.episode import Camera, Episode, require_cameras
from molmo_assets.core.errors import BadEpisode, Reason, UsageError
from molmo_assets.formats import droid
from molmo_assets.formats.base import Check, Finished, Format, Group, Pack, Part, Sample
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.formats.lerobot import checking, features, groot, numbering, openpi, schema, shards
from molmo_assets.formats.scratch import Scratch
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import CameraView, ExportedEpisode, FrameCache

_TRAIN = (
    'lerobot-train --policy.type=act --policy.push_to_hub=false --dataset.repo_id=local/data --dataset.root="$DATA"'
)
_SLOW_TO_READ = (
    "Its video is copied. That is quick to write, but LeRobot reads it over ten times as slowly as it does "
    "the default. Remove `video: copy` before you train on it."
)


class LeRobot(Format):
    needs = frozenset({"actions"})
    keys = frozenset({"depth", "video", "version", "preset", "features", "horizon"})
    one_fps = True
    scanned = ("chunk-*/*.parquet", "data/*/*.parquet")
    conventions: ClassVar = {
        "frames": "an episode, and its video, have the frames that have an action",
        "fps": "the true rate, rounded; video is stamped to match, and step_ms in the episodes' metadata is exact",
        "image_stats": "of some keyframes of each video",
        "generation": "rises whenever episodes are renumbered, as when a shard is removed or redone",
    }

    def __init__(self, settings: Export) -> None:
        super().__init__(settings)
        preset, changed = settings.preset, settings.changed()
        self.version = settings.version or ("2.1" if preset else "3.0")
        self.hub_tag = f"v{self.version}"
        if preset and self.version != "2.1":
            raise UsageError(f"version: {'GR00T' if preset == 'groot' else preset} reads version 2.1. Remove the key.")
        if settings.depth and self.version != "3.0":
            raise UsageError("depth: LeRobot has depth only in version 3.0. Remove the key.")
        if "horizon" in changed and preset != "openpi":
            raise UsageError("horizon: it is for the norm stats of `preset: openpi`. Remove the key.")
        for key in sorted(changed.keys() & {"action", "state"}) if preset == "openpi" else ():
            raise UsageError(f"{key}: `preset: openpi` sets the action and the state itself. Remove the key.")
        if preset and settings.state == "aligned":
            raise UsageError("state: GR00T pairs state and action by name, and needs no `aligned`. Remove the key.")

    @property
    def decodes(self) -> bool:
        return super().decodes or bool(self.settings.preset)

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        if self.settings.preset == "openpi" and episode.robot != "franka":
            raise BadEpisode(Reason.ACTIONS_MISSING, f"`preset: openpi` is for Franka, and this is {episode.robot}.")
        if not self._is_droid(episode):
            return super().prepare(episode, cameras, frame_cache)
        if self.settings.changed().keys() & {"action", "state"}:
            raise UsageError("`preset: groot` sets Franka's action and state itself. Remove those keys.")
        require_cameras(cameras, episode.cameras)
        lack = droid.lacking_camera(roles := droid.cameras_by_role(cameras or episode.cameras))
        if lack and (self.settings.preset == "openpi" or not roles):
            raise BadEpisode(Reason.CAMERA_MISSING, f"the preset {lack}")
        exported = super().prepare(episode, [*roles.values()], frame_cache)
        if lack:  # A modality config of the user's own may do with less.
            exported.dropped_fields.add(f"GR00T's DROID embodiment {lack}")
        vectors = groot.vectors if self.settings.preset == "groot" else openpi.vectors
        state, action = vectors(exported.state, droid.CLOSED_POSITION), vectors(exported.action, droid.CLOSED_COMMAND)
        return replace(exported, state=state, action=action)

    def view(
        self, episode: Episode, camera: Camera, frame_cache: FrameCache, resize: tuple[int, int] | None
    ) -> CameraView:
        view = super().view(episode, camera, frame_cache, resize or (droid.SIZE if self._is_droid(episode) else None))
        # LeRobot's tools take each frame of a video for a row.
        return replace(view, times=list(episode.frames)[:: self.settings.frame_stride])

    def views_by_key(self, exported: ExportedEpisode) -> dict[str, CameraView]:
        by_name = {view.camera.name: view for view in exported.views}
        if not self._is_droid(exported.episode):
            return {schema.IMAGES + name: view for name, view in by_name.items()}
        roles = {role: by_name[name] for role, name in droid.cameras_by_role(by_name).items()}
        if self.settings.preset == "groot":
            return {groot.VIDEO_KEYS[role]: view for role, view in roles.items()}
        # openpi asks for a second exterior view, though its models never look at it.
        return roles | {droid.EXTERIOR_2: roles.get(droid.EXTERIOR_2, roles[droid.EXTERIOR_1])}

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        views, settings = self.views_by_key(exported), self.settings
        columns: dict[str, features.Column] = {
            name: replace(vectors, values=vectors.values[:: exported.stride])
            for name, vectors in {schema.STATE: exported.state, schema.ACTION: exported.action}.items()
        }
        if settings.preset == "openpi":
            columns = dict(openpi.columns(exported))
            exported.more_stats.add(openpi.CHUNK_STATS, openpi.chunk_summary(exported, settings.horizon))
        columns |= features.extra_columns(exported, views, settings.features)
        return [shards.convert(exported, views, columns, settings, scratch)]

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        return shards.pack(samples, folder, stem, joined=self.version == "3.0")

    @property
    def shares_files(self) -> bool:
        return self.version == "3.0"

    def repack(self, parts: Sequence[Part], folder: Path, stem: str) -> Pack:
        return shards.repack(parts, folder, stem)

    def finish(self, group: Group) -> Finished:
        finished, settings = numbering.finish(group, self.version, self.settings), self.settings
        is_copied = not LeRobot(settings.model_copy(update={"depth": False})).decodes
        return replace(finished, warnings=finished.warnings + [_SLOW_TO_READ] * bool(is_copied))

    def opening_code(self, folder: Path) -> str:
        module = "lerobot.datasets.lerobot_dataset"
        return f"from {module} import LeRobotDataset; data = LeRobotDataset('local/data', root={str(folder)!r})"

    def training_command(self, group: Mapping[str, Any]) -> str:
        if self.settings.preset == "groot":
            return groot.training_command(group["robot"])
        if self.settings.preset == "openpi":
            return f"{openpi.COMMAND}  # after pasting $DATA/{openpi.CONFIG_FILE}"
        return _TRAIN if self.version == "3.0" else f"{_TRAIN}  # with LeRobot 0.3.3, the last to read version 2.1"

    def training_notes(self, group: Mapping[str, Any]) -> list[str]:
        step_ms, fps = 1000 / group["fps"][0], schema.declared_fps(group["fps"][0])
        notes = [
            f"It is in LeRobot's format v{self.version}. `meta/info.json` names every dimension.",
            f"A step is {step_ms:g} ms. LeRobot wants a whole frame rate, so {fps} fps is declared.",
        ]
        if self.version == "3.0":
            notes.append("Before LeRobot 0.7, its streaming reader is wrong beyond the first video file of a data set.")
        if self.settings.preset == "openpi":
            notes.append(f"Actions are joint positions. `{openpi.NORM_STATS_FILE}` is for `{openpi.CONFIG_FILE}`.")
        return notes

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes) -> Iterator[Check]:
        return checking.checks(folder, episodes, self.settings.frame_stride)

    def _is_droid(self, episode: Episode) -> bool:
        return bool(self.settings.preset) and episode.robot == "franka"
