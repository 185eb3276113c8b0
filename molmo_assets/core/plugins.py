"""Sources, transforms, columns and formats by name. Entry points are read only for a name that is not built in."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, Literal

from molmo_assets.core.errors import suggest
from molmo_assets.core.user_code import UserCode

PluginGroup = Literal["sources", "transforms", "columns", "formats"]
BUILT_IN: Mapping[PluginGroup, Mapping[str, str]] = {
    "sources": {
        "molmobot": "molmo_assets.sources.molmobot.source:MolmoBot",
        "radym": "molmo_assets.sources.radym.source:RadymClips",
    },
    "transforms": {
        "trim_idle": "molmo_assets.transforms.trimming:trim_idle",
        "paraphrase": "molmo_assets.transforms.phrases:paraphrase",
        "delta_actions": "molmo_assets.transforms.deltas:delta_actions",
        "scale_gripper": "molmo_assets.transforms.grippers:scale_gripper",
        "rotations_6d": "molmo_assets.transforms.rotations:rotations_6d",
        "drop_frozen": "molmo_assets.transforms.frozen:drop_frozen",
    },
    "columns": {
        "jerk": "molmo_assets.transforms.quality:jerk",
        "gripper_chatter": "molmo_assets.transforms.quality:gripper_chatter",
        "retries": "molmo_assets.transforms.quality:retries",
        "frozen_camera": "molmo_assets.transforms.frozen:frozen_camera",
    },
    "formats": {
        "cosmos": "molmo_assets.formats.cosmos:Cosmos",
        "webdataset": "molmo_assets.formats.webdataset:WebDataset",
        "radym": "molmo_assets.formats.radym:Radym",
        "lerobot": "molmo_assets.formats.lerobot:LeRobot",
    },
}
_BUNDLED_SOURCES = {"lerobot": ("molmo_assets.sources.lerobot.source:LeRobotDataSets", "1")}
"""Ours, but treated as plug-ins are: their options enter fingerprints, and exports state their episodes' lengths.

Raise one's version when the same input gives another result.
"""


def _ours(group: PluginGroup) -> dict[str, str]:
    bundled = {name: reference for name, (reference, _) in _BUNDLED_SOURCES.items() if group == "sources"}
    return {**BUILT_IN[group], **bundled}


def reference_to(group: PluginGroup, name: str) -> str:
    """As `module:name`. Raises ValueError, for a recipe's reader to place."""
    if found := _ours(group).get(name.lower()) or _installed(group).get(name.lower()):
        return found
    raise ValueError(f"'{name[:80]}' is not a choice. {suggest(name, [*_ours(group), *_installed(group)])}")


def load_plugin(group: PluginGroup, name: str) -> Any:
    if name not in _ours(group):
        return UserCode.find(reference_to(group, name)).load()
    module, _, attribute = _ours(group)[name].partition(":")
    return getattr(import_module(module), attribute)


def plugin_fingerprints(group: PluginGroup, name: str) -> list[str]:
    """Of its code, which changes without a version. There is none for what is built in."""
    if group == "sources" and name in _BUNDLED_SOURCES:
        return [f"{name} {_BUNDLED_SOURCES[name][1]}"]
    return [] if name in BUILT_IN[group] else [UserCode.find(reference_to(group, name)).fingerprint]


@cache
def _installed(group: PluginGroup) -> dict[str, str]:
    from importlib.metadata import entry_points

    found = entry_points(group=f"molmo_assets.{'transforms' if group == 'columns' else group}")  # They share one.
    return {each.name.lower(): f"{each.module}:{each.attr}" for each in found}
