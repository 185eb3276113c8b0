"""One open episode, which gives its steps as samples, in ascending order."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.loaders.episodes.footage import Footage, Recent
from molmo_assets.loaders.episodes.shaping import Shaped, Shaper
from molmo_assets.loaders.stream import Sample
from molmo_assets.transforms.dimensions import is_of_gripper
from molmo_assets.transforms.phrases import paraphrases
from molmo_assets.transforms.views import CameraView, ExportedEpisode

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
    commands, weights = exported.at_frames(action)[:, columns], np.ones(count)
    reach = max(1, round(GRASP_S * exported.fps))
    is_high = commands > (commands.min(axis=0) + commands.max(axis=0)) / 2
    for turn in np.flatnonzero((is_high[1:] != is_high[:-1]).any(axis=1)) + 1:
        weights[max(0, turn - reach) : turn + reach] = grasp_weight
    edges = np.cumsum(weights)
    draws = (np.arange(count) + random.random()) * edges[-1] / count
    return list(map(int, np.searchsorted(edges[:-1], draws, side="right")))


class OpenEpisode:
    def __init__(self, shaped: Shaped, steps: Sequence[int], shaper: Shaper, footage: Footage) -> None:
        """`steps` are all that will be asked for. It keeps nothing of the episode that samples do not show."""
        exported, views = shaped.exported, shaped.views
        self._options = options = shaper.samples
        self._id = exported.episode.ref.id
        self._state, self._action = exported.at_frames(exported.state), exported.at_frames(exported.action)
        texts = paraphrases(exported.episode.scene) if shaper.options.paraphrase else [(exported.instruction, 1.0)]
        self._instructions, self._chances = [text for text, _ in texts], list(accumulate(p for _, p in texts))
        shown = sorted({earlier for step in steps for earlier in self._history(step)})
        decoders: dict[object, Recent] = {}  # A preset can show one camera under two names.
        self._pictures: dict[str, Recent] = {}
        for name, view in views.items():
            if (sight := (view.camera.name, view.framing)) not in decoders:
                decoders[sight] = footage.pictures(view, shown)
            self._pictures[name] = decoders[sight]
        self._depths = {name: footage.depths(views[name], shown) for name in views if name in shaped.layout.with_depth}
        self._is_sole_use = len(shown) == len(steps) and len(decoders) == len(views)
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
            "images": {
                name: pictures.stacked(history, is_sole_use=self._is_sole_use)
                for name, pictures in self._pictures.items()
            },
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


def _intrinsic_matrices(view: CameraView) -> NDArray[np.float32]:
    matrices = np.tile(np.eye(3, dtype=np.float32), (len(view.times), 1, 1))
    matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]] = view.intrinsics()
    return matrices
