"""The formats by name. Each is imported only when it is used."""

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


def load_format(settings: Export) -> "Format":
    """Raises UsageError, starting with the key at fault, for settings that the format cannot follow."""
    kind: type[Format] = load_plugin("formats", settings.format)
    for key in sorted(settings.changed().keys() - COMMON_KEYS - kind.keys):
        raise UsageError(f"{key}: the {settings.format} format does not take this key. Remove it.")
    return kind(settings)
