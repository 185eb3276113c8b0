"""The formats by name. Each is imported only when it is used."""

from contextlib import suppress
from typing import TYPE_CHECKING

from molmo_assets.core.errors import UsageError
from molmo_assets.core.plugins import load_plugin
from molmo_assets.recipe.settings import Export

if TYPE_CHECKING:
    from molmo_assets.formats.base import Format

_LAYOUT_VERSIONS = {"cosmos": 1, "webdataset": 1, "radym": 1, "lerobot": 1}
"""Raise one when the same input gives other bytes, and every shard is converted again."""
COMMON_KEYS = {
    "format",
    "name",
    "cameras",
    "action",
    "state",
    "samples_per_file",
    "group_by",
    "frame_stride",
    "resize",
    "crop",
    "to",
    "private",
    "options",
}


def format_version(name: str) -> int:
    return _LAYOUT_VERSIONS.get(name, 1)


def corrections_of(settings: Export) -> list[str]:
    """Ingredients of a fingerprint, for settings whose files an earlier release wrote wrongly."""
    return ["DROID's axes"] if settings.preset == "groot" else []


def template_of(settings: Export) -> list[str | None]:
    """Likewise, for what `like` names. `status` must go on where that cannot be read; a run says why not."""
    if settings.like is None:
        return []
    from molmo_assets.formats.lerobot.like.template import read_template

    with suppress(UsageError):
        return [read_template(settings.like).fingerprint]
    return [None]


def load_format(settings: Export) -> "Format":
    """Raises UsageError, starting with the key at fault, for settings that the format cannot follow."""
    kind: type[Format] = load_plugin("formats", settings.format)
    if settings.format == "lerobot" and (settings.like or settings.map):
        from molmo_assets.formats.lerobot.like.format import LeRobotLike

        kind = LeRobotLike
    for key in sorted(settings.changed().keys() - COMMON_KEYS - kind.keys):
        raise UsageError(f"{key}: the {settings.format} format does not take this key. Remove it.")
    return kind(settings)
