"""The formats by name. Each is imported only when it is used."""

from importlib import import_module
from typing import TYPE_CHECKING

from molmo_assets.errors import UsageError
from molmo_assets.recipe.settings import Export

if TYPE_CHECKING:
    from molmo_assets.formats.base import Format

# The class in the module of the same name, and the layout's version. Raise a version when the same
# input gives other bytes, and every shard is converted again.
_FORMATS = {"cosmos": ("Cosmos", 1), "webdataset": ("WebDataset", 1), "radym": ("Radym", 1), "lerobot": ("LeRobot", 1)}
FORMAT_VERSIONS = {name: version for name, (_, version) in _FORMATS.items()}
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
}


def load_format(settings: Export) -> "Format":
    """Raises UsageError, starting with the key at fault, for settings that the format cannot follow."""
    kind: type[Format] = getattr(import_module(f"molmo_assets.formats.{settings.format}"), _FORMATS[settings.format][0])
    for key in sorted(settings.changed().keys() - COMMON_KEYS - kind.keys):
        raise UsageError(f"{key}: the {settings.format} format does not take this key. Remove it.")
    return kind(settings)
