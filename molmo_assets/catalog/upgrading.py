"""Rows as earlier releases stored them, which knew only MolmoBot's houses and Radym's clips."""

from typing import Any

from molmo_assets.sources.molmobot.log import action_count
from molmo_assets.sources.molmobot.object_names import category_of


def row_from_version_1(row: dict[str, Any]) -> dict[str, Any]:
    """It held a name's start as the category. What only the h5 file can tell stays null."""
    categories = {name: category_of(row[name]) for name in ("object", "receptacle")}
    has_actions = row["steps"] and row["h5"].endswith(".h5")
    return row | categories | {"frames": action_count(row["steps"]) if has_actions else row["steps"]}
