"""What a destination should hold of a split, and which of the files there are ours."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from molmo_assets.core.digests import Checksum, checksum_of, checksum_of_bytes
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.formats.card import CARD_FILE
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import FORMAT_VERSION, json_bytes, read_document
from molmo_assets.io.storage import Location
from molmo_assets.pipeline.exporting.listed_files import is_inside

JOURNAL = ".molmo-assets-upload.json"
REMEDY = "Give another `to:`, or empty that one."


@dataclass(frozen=True)
class Mirror:
    """What the destination should hold."""

    folder: Path
    target: Location
    owner: dict[str, Any]
    files: dict[str, Checksum]
    rewritten: dict[str, bytes]

    @classmethod
    def of(cls, folder: Path, target: Location, recipe: str | None) -> "Mirror":
        if target.is_local and Path(target.url).resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{target} is inside the export itself. Give another `to:`.")
        with explaining_os_errors(folder):
            document, rewritten = read_document(folder / EXPORT_FILE) or {}, {}
            if "files" not in document:
                raise MolmoAssetsError(f"{folder / EXPORT_FILE} is missing or damaged. Export it again.")
            files = document["files"]
            for name in files:
                if not is_inside(name):
                    raise MolmoAssetsError(f"{folder / EXPORT_FILE} lists {name}, outside it. Export it again.")
                if PurePosixPath(name).name == "wdinfo.json":
                    wdinfo = orjson.loads(_unchanged(folder / name, files[name]).read_bytes())
                    root = str((target / name).parent)
                    # Cosmos takes the bucket from its own config.
                    rewritten[name] = json_bytes(wdinfo | {"root": root.split("/", 3)[3] if target.is_s3 else root})
                    files[name] = checksum_of_bytes(rewritten[name])
        document["counts"]["bytes"] = sum(file["bytes"] for file in files.values())
        document |= {"recipe": recipe} if recipe else {}
        rewritten[EXPORT_FILE] = json_bytes({"format_version": FORMAT_VERSION, **document})
        return cls(
            folder,
            target,
            owner_of(document),
            files | {EXPORT_FILE: checksum_of_bytes(rewritten[EXPORT_FILE])},
            rewritten,
        )

    def content(self, name: str) -> bytes | Path:
        with explaining_os_errors(self.folder / name):
            return self.rewritten.get(name) or _unchanged(self.folder / name, self.files[name])


def journal_bytes(owner: dict[str, Any], files: dict[str, str | None]) -> bytes:
    return orjson.dumps({"format_version": FORMAT_VERSION, "owner": owner, "files": files})


def earlier_files(
    target: Location, owner: dict[str, Any], read: Callable[[Location], bytes | None] = Location.read
) -> dict[str, str | None]:
    """The names that earlier uploads of this export may have written, with their checksums where those are sure."""
    files: dict[str, str | None] = {}
    for name in (EXPORT_FILE, JOURNAL):
        if (content := read(target / name)) is None:
            continue
        try:
            stored = orjson.loads(content)
            if stored["format_version"] > FORMAT_VERSION:
                raise FatalError(f"{target / name} is from a later release. Upgrade molmo-assets.")
            if name == JOURNAL:
                found, files = dict(stored["owner"]), dict.fromkeys(files) | stored["files"]
            else:
                found, files = owner_of(stored), {each: file["sha256"] for each, file in stored["files"].items()}
                files[EXPORT_FILE] = checksum_of_bytes(content)["sha256"]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{target / name} is damaged, or is not from molmo-assets. {REMEDY}") from None
        for aspect in (aspect for aspect in owner if found.get(aspect) != owner[aspect]):
            raise UsageError(
                f"{target} holds another export: its {aspect} is {found.get(aspect)}, not {owner[aspect]}. {REMEDY}"
            )
    return files


def owner_of(document: dict[str, Any]) -> dict[str, Any]:
    """What stays the same while an export grows or its settings change."""
    source = document["source"].get("repo") or document["source"].get("folder")
    return {key: document[key] for key in ("format", "name", "split")} | {
        "source": source,
        "recipe": document.get("recipe"),
    }


def is_metadata(name: str) -> bool:
    """Whether it lists or describes other files. `meta` is LeRobot's."""
    path = PurePosixPath(name)
    return path.name in (EXPORT_FILE, EPISODES_FILE, CARD_FILE, "wdinfo.json") or "meta" in path.parts[:-1]


def _unchanged(path: Path, listed: Checksum) -> Path:
    if checksum_of(path) != listed:
        raise damage_in(path)
    return path
