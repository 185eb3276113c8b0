"""The LeRobot format, with the features, rate and codec of the template."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason, UsageError
from molmo_assets.core.vectors import Vectors, fits_float32
from molmo_assets.formats.base import Finished, Format, Group, Pack, Part, Sample
from molmo_assets.formats.lerobot import LeRobot, numbering, shards
from molmo_assets.formats.lerobot.like.mapping import MAIN_FEATURES, Constant, FeatureMap, NumberSource
from molmo_assets.formats.lerobot.like.proposal import differ_in_shape, proposed_map
from molmo_assets.formats.lerobot.like.ranges import read_ranges, unit_warnings
from molmo_assets.formats.lerobot.like.template import read_template
from molmo_assets.formats.scratch import Scratch
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.dimensions import columns_of
from molmo_assets.transforms.views import CameraView, ExportedEpisode, FrameCache
from molmo_assets.validation.checks import check_steps
from molmo_assets.video.container import probe
from molmo_assets.video.framing import Framing

_SET_BY_THE_TEMPLATE = {"cameras", "resize", "frame_stride", "depth", "preset", "features"}
_RATE_TOLERANCE = 0.02
_MISFITS_SHOWN = 4


class LeRobotLike(LeRobot):
    keys = LeRobot.keys | {"like", "map"}
    conventions = LeRobot.conventions | {
        "fps": "that of `like`. A row is the latest step at its time, so steps repeat or are dropped to fit",
        "units": "each number is the one of ours that `map` names, times its scale, plus its offset",
    }

    def __init__(self, settings: Export) -> None:
        if settings.like is None:
            raise UsageError("map: it says what fills the features of `like`. Give that key too.")
        for key in sorted(settings.changed().keys() & _SET_BY_THE_TEMPLATE):
            raise UsageError(f"{key}: `like` and `map` decide the features, their sizes and rate. Remove the key.")
        if settings.video == "copy":
            raise UsageError("video: `like` encodes it as that data set's is. Remove the key.")
        super().__init__(settings)
        self.folder, self.template = settings.like, read_template(settings.like)
        if self.template.version != self.version:
            raise UsageError(
                f"like: {self.folder} is in version {self.template.version}, and the export in {self.version}. LeRobot "
                "merges 3.0 alone: upgrade it with lerobot.scripts.convert_dataset_v21_to_v30, or set `version`."
            )
        self.map = FeatureMap.read(settings.map, self.template)

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        offered = [name for name in episode.cameras if cameras is None or name in cameras]
        used = [*dict.fromkeys(each.name for each in self.map.cameras.values() if each.name in offered)]
        plain = Format.prepare(self, episode, used or offered[:1], frame_cache)
        views, ours = {view.camera.name: view for view in plain.views}, _vectors_by_prefix(plain)
        if misfits := list(self._misfits(views, ours)):
            raise BadEpisode(Reason.ACTIONS_MISSING, self._refusal(misfits, episode, offered, ours))
        steps = steps_at_rate(len(episode), plain.fps, self.template.fps)
        if _whole_rate(plain.fps) != self.template.fps:
            how = "repeated" if self.template.fps > plain.fps else "dropped"
            plain.dropped_fields.add(
                f"Steps are {how}, each with its picture, state and action, to make {self.template.fps} fps of "
                f"{plain.fps:.4g}."
            )
            if any(ours[prefix].is_relative for prefix in self._prefixes()):
                sentence = f"its relative actions cannot be {how} for {self.template.fps} fps. Use absolute ones."
                raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
        check_steps(episode, {prefix: ours[prefix] for prefix in self._prefixes()})
        frames = [episode.frames[step] for step in steps]
        columns = {key: self._column(key, ours, steps) for key in self.map.numbers}
        main = {MAIN_FEATURES[key]: columns[key] for key in reversed(MAIN_FEATURES) if key in columns}
        nothing = Vectors(np.empty((len(steps), 0)), ())
        timed = replace(
            episode,
            frames=frames,
            last_frames=(),
            states=columns,
            actions={},
            scene=replace(episode.scene, step_ms=1000 / self.template.fps, stated_fps=float(self.template.fps)),
        )
        return replace(
            plain,
            episode=timed,
            views=[self._fitted(key, views[each.name], frames) for key, each in self.map.cameras.items()],
            state=main.get("state", nothing),
            action=replace(main.get("action", nothing), filled_rows=plain.action.filled_rows),
            dropped_fields=plain.dropped_fields.union(*(ours[prefix].warnings for prefix in self._prefixes())),
        )

    def views_by_key(self, exported: ExportedEpisode) -> dict[str, CameraView]:
        return dict(zip(self.map.cameras, exported.views, strict=True))

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        views = self.views_by_key(exported)
        return [shards.convert(exported, views, exported.episode.states, self.settings, scratch, self.template)]

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        return shards.pack(samples, folder, stem, joined=self.version == "3.0", template=self.template)

    def repack(self, parts: Sequence[Part], folder: Path, stem: str) -> Pack:
        return shards.repack(parts, folder, stem, self.template)

    def finish(self, group: Group) -> Finished:
        theirs = self.template
        kind = {
            **group.kind,
            "robot": theirs.robot_type,
            "features": theirs.features,
            "index_stats": theirs.index_stats,
        }
        finished = numbering.finish(replace(group, kind=kind), self.version, self.settings)
        doubts = unit_warnings(self.folder, theirs, self.map, group.stats.by_name)
        return replace(finished, warnings=[*finished.warnings, *doubts])

    def training_notes(self, group: Mapping[str, Any]) -> list[str]:
        return [
            f"It has the features, frame rate and robot type of another LeRobot v{self.version} data set, so that "
            "LeRobot's merge takes both. `map` in `export.json` says where each number came from.",
        ]

    def _prefixes(self) -> set[str]:
        sources = (each for own in self.map.numbers.values() for each in own.values())
        return {each.name.partition("/")[0] for each in sources if isinstance(each, NumberSource)}

    def _misfits(self, views: Mapping[str, CameraView], ours: Mapping[str, Vectors]) -> Iterator[str]:
        for key, camera in self.map.cameras.items():
            if camera.name not in views:
                yield f"{key} (it has no camera {camera.name})" if key in self.settings.map else key
            elif not camera.fit and differ_in_shape(views[camera.name].size[::-1], self.template.streams[key].size):
                yield f"{key} (its pictures have another shape: say `fit: crop` or `fit: stretch`)"
        for key, sources in self.map.numbers.items():
            names = [each.name.split("/", 1) for each in sources.values() if isinstance(each, NumberSource)]
            if lacking := [name for prefix, name in names if prefix not in ours or name not in ours[prefix].names]:
                yield f"{key} (it has no {', '.join(lacking[:_MISFITS_SHOWN])})" if key in self.settings.map else key

    def _refusal(self, misfits: list[str], episode: Episode, cameras: list[str], ours: Mapping[str, Vectors]) -> str:
        videos = {name: probe(episode.cameras[name].clip()) for name in cameras}
        sizes = {name: Framing.of(video, self.settings.crop, None).size[::-1] for name, video in videos.items()}
        ranges = read_ranges(self.folder, self.template)
        return (
            f"`map` does not say what fills {', '.join(misfits)}.\n"
            f"Its cameras: {', '.join(cameras)}.\n"
            f"Its state: {', '.join(ours['state'].names)}.\nIts action: {', '.join(ours['action'].names)}.\n"
            "Start from this, and check each line. Where units differ, write {from: NAME, scale: S, offset: O}.\n"
            f"{proposed_map(self.template, self.settings.map, sizes, ours, ranges)}\n"
        )

    def _column(self, key: str, ours: Mapping[str, Vectors], steps: NDArray[np.intp]) -> Vectors:
        def values(source: NumberSource | Constant) -> NDArray[np.float64]:
            if isinstance(source, Constant):
                return np.full((len(steps), 1), source.value)
            prefix, name = source.name.split("/", 1)
            return columns_of(ours[prefix], [name])[steps] * source.scale + source.offset

        column = Vectors(np.hstack([*map(values, self.map.numbers[key].values())]), tuple(self.map.numbers[key]))
        if not fits_float32(column.values):
            raise BadEpisode(Reason.NOT_FINITE, f"with the scale in `map`, its {key} is not finite.")
        return column

    def _fitted(self, key: str, view: CameraView, frames: list[int]) -> CameraView:
        framing = replace(view.framing, size=self.template.streams[key].size[::-1])
        return replace(view, times=frames, framing=_middle(framing) if self.map.cameras[key].fit == "crop" else framing)


def steps_at_rate(length: int, fps: float, wanted: int) -> NDArray[np.intp]:
    """For each row, the latest step at its time. That is what a robot would see, and the target that it would hold."""
    rate = _whole_rate(fps)
    steps = (np.arange(int(length * wanted / rate) + 1) * rate / wanted).astype(np.intp)
    return steps[steps < length]


def _whole_rate(fps: float) -> float:
    """15.15 counts as 15, as in any LeRobot export. At 30 fps each step then lasts two rows, and none just one."""
    return round(fps) if abs(round(fps) / fps - 1) <= _RATE_TOLERANCE else fps


def _vectors_by_prefix(exported: ExportedEpisode) -> Mapping[str, Vectors]:
    chosen = {"state": exported.state, "action": exported.action}
    return ChainMap(chosen, exported.episode.states, exported.episode.actions)  # type: ignore[arg-type]


def _middle(framing: Framing) -> Framing:
    """The largest part of what is kept that has the shape of its size."""
    zoom = min(kept / side for kept, side in zip(framing.kept, framing.size, strict=True))
    (left, top), (width, height) = framing.corner, (max(1, round(side * zoom)) for side in framing.size)
    corner = left + (framing.kept[0] - width) // 2, top + (framing.kept[1] - height) // 2
    return replace(framing, corner=corner, kept=(width, height))
