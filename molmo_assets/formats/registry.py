"""The formats by name."""

from importlib import import_module

from molmo_assets.errors import UsageError
from molmo_assets.formats.base import Format
from molmo_assets.recipe.settings import Export

FORMATS = {"cosmos": "molmo_assets.formats.cosmos:Cosmos"}
COMMON_KEYS = {"format", "name", "cameras", "action", "state", "samples_per_file", "group_by"}


def load_format(settings: Export) -> Format:
    """Raises UsageError, starting with the key at fault, for settings that the format cannot follow."""
    if settings.format not in FORMATS:
        raise UsageError(f"format: this version cannot write {settings.format}. Choose from: {', '.join(FORMATS)}.")
    module, _, name = FORMATS[settings.format].partition(":")
    kind: type[Format] = getattr(import_module(module), name)
    for key in sorted(settings.changed().keys() - COMMON_KEYS - kind.keys):
        raise UsageError(f"{key}: the {settings.format} format does not take this key. Remove it.")
    return kind(settings)
