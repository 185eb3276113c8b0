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
        "lerobot": "molmo_assets.sources.lerobot.source:LeRobotDataSets",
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


def reference_to(group: PluginGroup, name: str) -> str:
    """As `module:name`. Raises ValueError, for a recipe's reader to place."""
    if found := BUILT_IN[group].get(name.lower()) or _installed(group).get(name.lower()):
        return found
    raise ValueError(f"'{name[:80]}' is not a choice. {suggest(name, [*BUILT_IN[group], *_installed(group)])}")


def load_plugin(group: PluginGroup, name: str) -> Any:
    if name not in BUILT_IN[group]:
        return UserCode.find(reference_to(group, name)).load()
    module, _, attribute = BUILT_IN[group][name].partition(":")
    return getattr(import_module(module), attribute)


def plugin_fingerprints(group: PluginGroup, name: str) -> list[str]:
    """Of its code, which changes without a version. There is none for what is built in."""
    return [] if name in BUILT_IN[group] else [UserCode.find(reference_to(group, name)).fingerprint]


@cache
def _installed(group: PluginGroup) -> dict[str, str]:
    from importlib.metadata import entry_points

    found = entry_points(group=f"molmo_assets.{'transforms' if group == 'columns' else group}")  # They share one.
    return {each.name.lower(): f"{each.module}:{each.attr}" for each in found}
