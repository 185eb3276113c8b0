"""Keeps episodes that must not be mixed apart, or refuses to export them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.core.robots import MOVE_GROUPS
from molmo_assets.transforms.views import ExportedEpisode


@dataclass(frozen=True)
class EpisodeSchema:
    robot: str
    action_names: tuple[str, ...]
    state_names: tuple[str, ...]
    cameras: tuple[str, ...]
    fps: float
    example: str = field(compare=False)
    """An episode of this kind."""

    @classmethod
    def of(cls, exported: ExportedEpisode) -> "EpisodeSchema":
        key = exported.episode.ref
        example = f"{key.config}/part{key.part}/{key.house} traj_{key.traj}"
        cameras = tuple(view.camera.name for view in exported.views)
        return cls(exported.episode.robot, exported.action.names, exported.state.names, cameras, exported.fps, example)

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> "EpisodeSchema":
        names = (tuple(fields[name]) for name in ("action_names", "state_names", "cameras"))
        action_names, state_names, cameras = names
        return cls(fields["robot"], action_names, state_names, cameras, fields["fps"], fields["example"])


def group_folder(exported: ExportedEpisode, group_by: Sequence[str]) -> str:
    """Depends on this episode alone, so that shards agree without meeting. Empty without `group_by`."""
    kind, words = EpisodeSchema.of(exported), []
    if "robot" in group_by:
        words.append(kind.robot)
        is_usual = kind.robot == "franka" and len(exported.action.groups) >= len(MOVE_GROUPS["franka"])
        if not is_usual and "task" not in group_by:
            # The other robots' action layouts differ from task to task.
            words.append(f"{len(kind.action_names)}d_{fingerprint(kind.action_names, kind.state_names)[:4]}")
    if "task" in group_by:
        words.append(re.sub(r"[^a-z0-9]+", "_", (exported.episode.scene.task_type or "").lower())[:60] or "no_task")
    if "fps" in group_by:
        words.append(f"{kind.fps:.5g}fps".replace(".", "_"))
    if "cameras" in group_by:
        words.append(f"{len(kind.cameras)}cams_{fingerprint(kind.cameras)[:4]}")
    return "-".join(words)


def refuse_mixture(kinds: Iterable[EpisodeSchema], export: str, group_by: Sequence[str], *, one_fps: bool) -> None:
    """`kinds` are those that would share a folder."""
    kinds = list(kinds)
    aspects: list[tuple[str, str, dict[object, str]]] = [
        ("robot", "robots", {kind.robot: f"{kind.robot} ({kind.example})" for kind in kinds}),
        ("robot", "action or state layouts", _layouts(kinds)),
        ("cameras", "camera sets", {k.cameras: f"[{', '.join(k.cameras)}] ({k.example})" for k in kinds}),
        ("fps", "frame rates", {k.fps: f"{k.fps:.5g} fps ({k.example})" for k in kinds if one_fps}),
    ]
    mixed = [(key, what, found) for key, what, found in aspects if len(found) > 1]
    if mixed:
        differences = "; ".join(f"{what}: {' and '.join(sorted(found.values()))}" for _, what, found in mixed)
        needed = [key for key, _, _ in mixed]
        # Beside `task`, `robot` no longer tells layouts apart.
        kept = [key for key in group_by if key != "task" or not ("robot" in needed and "robot" in group_by)]
        keys = ", ".join(dict.fromkeys([*kept, *needed]))
        raise UsageError(
            f"Export '{export}' would mix {differences}. Give it `group_by: [{keys}]` to put each kind in a "
            "folder of its own, or choose episodes of one kind."
        )


def _layouts(kinds: Sequence[EpisodeSchema]) -> dict[object, str]:
    """Each by its widths, or by its names where the widths would not tell it from another."""
    layouts = {(kind.action_names, kind.state_names): kind.example for kind in kinds}
    widths = Counter((len(action), len(state)) for action, state in layouts)
    return {
        (action, state): f"{len(action)} action and {len(state)} state numbers ({example})"
        if widths[len(action), len(state)] == 1
        else f"the action [{', '.join(action)}] with the state [{', '.join(state)}] ({example})"
        for (action, state), example in layouts.items()
    }
