"""One open episode, which gives its steps as samples, in ascending order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from random import Random
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.loaders.episodes.options import SampleOptions
from molmo_assets.loaders.episodes.shaping import Shaped
from molmo_assets.loaders.stream import Sample
from molmo_assets.transforms.dimensions import is_of_gripper
from molmo_assets.transforms.phrases import paraphrases
from molmo_assets.transforms.views import CameraView, ExportedEpisode
from molmo_assets.video.depth import check_depth_video, decode_depth
from molmo_assets.video.framing import Framer
from molmo_assets.video.pyav import as_picture
from molmo_assets.video.seeking import Timeline
from molmo_assets.video.types import Clip

GRASP_S = 0.5
"""A step is around a grasp if a gripper's command turns within this time of it."""
_Array = NDArray[Any]


def weighted_steps(exported: ExportedEpisode, grasp_weight: float, random: Random) -> Sequence[int]:
    """As many steps as there are, ascending. One around a grasp or a release is `grasp_weight` times as likely."""
    count, action = exported.frames, exported.action
    if grasp_weight == 1:
        return range(count)
    if not (columns := [column for column, name in enumerate(action.names) if is_of_gripper(name)]):
        raise BadEpisode(Reason.ACTIONS_MISSING, "its action has no gripper, which `grasp_weight` needs.")
    commands, weights, reach = (
        exported.at_frames(action)[:, columns],
        np.ones(count),
        max(1, round(GRASP_S * exported.fps)),
    )
    is_high = commands > (commands.min(axis=0) + commands.max(axis=0)) / 2
    for turn in np.flatnonzero((is_high[1:] != is_high[:-1]).any(axis=1)) + 1:
        weights[max(0, turn - reach) : turn + reach] = grasp_weight
    edges = np.cumsum(weights)
    draws = (np.arange(count) + random.random()) * edges[-1] / count
    return list(map(int, np.searchsorted(edges[:-1], draws, side="right")))


class _Recent:
    """A video's latest pictures by step, which it decodes as they come due."""

    def __init__(self, steps: Sequence[int], pictures: Iterator[_Array]) -> None:
        self._coming = zip(steps, pictures, strict=False)
        self._held: dict[int, _Array] = {}

    def stacked(self, steps: Sequence[int]) -> _Array:
        while steps[-1] not in self._held:
            step, self._held[step] = next(self._coming)
            self._held = {step: picture for step, picture in self._held.items() if step >= steps[0]}
        return np.array([self._held[step] for step in steps])


class OpenEpisode:
    def __init__(self, shaped: Shaped, steps: Sequence[int], options: SampleOptions, paraphrase: bool) -> None:
        """`steps` are all that will be asked for. It keeps nothing of the episode that samples do not show."""
        exported, views, self._options = shaped.exported, shaped.views, options
        self._id = exported.episode.ref.id
        self._state, self._action = exported.at_frames(exported.state), exported.at_frames(exported.action)
        texts = paraphrases(exported.episode.scene) if paraphrase else [(exported.instruction, 1.0)]
        self._instructions, self._chances = [text for text, _ in texts], list(accumulate(p for _, p in texts))
        shown = sorted({earlier for step in steps for earlier in self._history(step)})
        sights = {name: (view.camera.name, view.framing) for name, view in views.items()}  # Two names may share one.
        recent = {
            sight: _Recent(shown, _pictures(views[name], shown))
            for sight, name in {v: k for k, v in sights.items()}.items()
        }
        self._pictures = {name: recent[sight] for name, sight in sights.items()}
        self._depths = {
            name: _Recent(shown, _depths(views[name], shown)) for name in views if name in shaped.layout.with_depth
        }
        self._matrices: dict[str, dict[str, _Array]] = {}
        if options.intrinsics:
            self._matrices["intrinsics"] = {name: _intrinsic_matrices(view) for name, view in views.items()}
        if options.poses:
            poses = {name: view.camera_from_world().astype(np.float32) for name, view in views.items()}
            self._matrices["camera_from_world"] = poses

    def sample(self, step: int, seed: int) -> Sample:
        history, coming = self._history(step), step + np.arange(self._options.horizon)
        instruction = self._instructions[0]
        if len(self._instructions) > 1:
            (instruction,) = Random(seed).choices(self._instructions, cum_weights=self._chances)
        sample = {
            "episode_id": self._id,
            "step": step,
            "instruction": instruction,
            "images": {name: pictures.stacked(history) for name, pictures in self._pictures.items()},
            "state": self._state[history],
            "action": self._action.take(coming, axis=0, mode="clip"),
            "action_is_pad": coming >= len(self._action),
            "__seed__": seed,
        }
        if self._depths:
            sample["depth"] = {name: depths.stacked(history) for name, depths in self._depths.items()}
        return sample | {
            key: {name: each[history] for name, each in by_name.items()} for key, by_name in self._matrices.items()
        }

    def _history(self, step: int) -> list[int]:
        return [max(0, earlier) for earlier in range(step + 1 - self._options.history, step + 1)]


def _frames(clip: Clip, view: CameraView, steps: Sequence[int]) -> Iterator[av.VideoFrame]:
    """The video's index and bytes are checked now, and its pictures as they are decoded."""
    timeline, times = Timeline.of(clip), [view.times[step] for step in steps]
    if len(timeline.times) != view.video_length:
        raise BadEpisode(
            Reason.FRAME_COUNT, f"{clip.label} has {len(timeline.times)} frames, but should have {view.video_length}."
        )

    def frames() -> Iterator[av.VideoFrame]:
        # A frame repeats where `like` asks for a higher rate.
        for (wanted, repeats), (time, frame) in zip(groupby(times), timeline.frames(times, strict=True), strict=False):
            if time != wanted:
                raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} gives no picture for frame {wanted}.")
            yield from (frame for _ in repeats)

    return frames()


def _pictures(view: CameraView, steps: Sequence[int]) -> Iterator[_Array]:
    """Their rows may be padded. Stacking them for a sample is the only copy."""
    return (
        frame.to_ndarray() for frame in map(Framer(view.framing, "rgb24"), _frames(view.camera.clip(), view, steps))
    )


def _depths(view: CameraView, steps: Sequence[int]) -> Iterator[_Array]:
    if view.camera.depths:
        return replace(view, times=[view.times[step] for step in steps]).depths()
    check_depth_video(clip := Clip(view.camera.videos[-1]))
    return (view.framing.nearest(decode_depth(as_picture(frame))) for frame in _frames(clip, view, steps))


def _intrinsic_matrices(view: CameraView) -> NDArray[np.float32]:
    matrices = np.tile(np.eye(3, dtype=np.float32), (len(view.times), 1, 1))
    matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]] = view.intrinsics()
    return matrices
