"""Keeps episodes that must not be mixed apart, or refuses to export them."""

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
        if kind.robot != "franka" or len(exported.action.groups) < len(MOVE_GROUPS["franka"]):
            # The other robots' action layouts differ from task to task.
            words.append(f"{len(kind.action_names)}d_{fingerprint(kind.action_names, kind.state_names)[:4]}")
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
        (
            "robot",
            "action or state layouts",
            {
                (kind.action_names, kind.state_names): f"{len(kind.action_names)} action and "
                f"{len(kind.state_names)} state numbers ({kind.example})"
                for kind in kinds
            },
        ),
        ("cameras", "camera sets", {k.cameras: f"[{', '.join(k.cameras)}] ({k.example})" for k in kinds}),
        ("fps", "frame rates", {k.fps: f"{k.fps:.5g} fps ({k.example})" for k in kinds if one_fps}),
    ]
    mixed = [(key, what, found) for key, what, found in aspects if len(found) > 1]
    if mixed:
        differences = "; ".join(f"{what}: {' and '.join(sorted(found.values()))}" for _, what, found in mixed)
        keys = ", ".join(dict.fromkeys([*group_by, *(key for key, _, _ in mixed)]))
        raise UsageError(
            f"Export '{export}' would mix {differences}. Give it `group_by: [{keys}]` to put each kind in a "
            "folder of its own, or choose episodes of one kind."
        )
