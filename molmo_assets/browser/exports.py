"""What the home's exports hold. A page names a split by this listing, and never by a path."""

from collections import Counter
from pathlib import Path
from typing import Any

from molmo_assets.core.errors import UsageError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.engine.job import Job
from molmo_assets.formats.card import with_data
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.export_file import read_description
from molmo_assets.io.home import Home

_NAMES_LISTED = 8
_SKIPPED_LISTED = 50


def export_splits(home: Home) -> dict[str, Path]:
    """By `recipe/export/split`."""
    folders = (path.parent for path in sorted(home.root.glob(f"exports/*/*/[!.]*/{EXPORT_FILE}")))
    return {"/".join(folder.parts[-3:]): folder for folder in folders}


def split_named(home: Home, name: str) -> Path:
    """A name without its split means the first."""
    splits = export_splits(home)
    folder = splits.get(name) or next((each for key, each in splits.items() if key.startswith(f"{name}/")), None)
    if folder is None:
        raise UsageError(f"{home.root} has no export '{name}'. Choose another, or run its recipe.")
    return folder


def contents_of(folder: Path) -> dict[str, Any]:
    if (document := read_description(folder)) is None:
        raise damage_in(folder / EXPORT_FILE)
    return {name: document.get(name) for name in ("format", "complete", "counts", "warnings", "source", "select")} | {
        "name": "/".join(folder.parts[-3:]),
        "folder": str(folder),
        "transforms": [each["use"] for each in document.get("transforms", ())],
        "skipped": document["skipped"][:_SKIPPED_LISTED],
        "groups": [_group(folder, each) for each in document["groups"]],
    }


def origin_filter(split: Path, source: dict[str, Any], jobs: list[Job]) -> dict[str, str]:
    """What an address needs beside an id to name an episode of this export, since sources can share ids."""
    stated, recipe = source.get("repo") or source["folder"], split.parts[-3]
    spelt = str.lower if source.get("repo") else str
    stores = {job.recipe.name: job.store for job in jobs if spelt(job.store.origin) == spelt(stated)}
    has_revisions = recipe in stores and len({each.id for each in stores.values()}) > 1
    origin = next((each.origin for each in stores.values()), stated)
    return {"recipe": recipe} if has_revisions else {"is.source": origin}


def _group(split: Path, group: dict[str, Any]) -> dict[str, Any]:
    command = group.get("train_with")
    return (
        {name: group.get(name) for name in ("folder", "robot", "cameras", "fps", "counts", "action_names")}
        | {name: Counter(group.get(name)).most_common(_NAMES_LISTED) for name in ("tasks", "objects")}
        | {"train_with": command and with_data(command, split / group["folder"])}
    )
