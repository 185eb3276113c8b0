"""What a destination should hold of a split, and which of the files there are ours."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from molmo_assets.core.batches import batched
from molmo_assets.core.digests import Checksum, checksum_of, checksum_of_bytes
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.formats.card import CARD_FILE
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.disk_dict import DiskDict
from molmo_assets.io.documents import FORMAT_VERSION, json_bytes
from molmo_assets.io.export_file import encoded_files, read_description, read_files, read_listing, write_listing
from molmo_assets.io.storage import Location
from molmo_assets.pipeline.exporting.listed_files import is_inside

JOURNAL = ".molmo-assets-upload.json"
REMEDY = "Give another `to:`, or empty that one."
_NAMES_AT_ONCE = 10_000
Fetch = Callable[[Location, Path], Path | None]
"""Copies a file of the destination to a path, or below it. None if it is absent."""


@dataclass(frozen=True)
class Mirror:
    """What the destination should hold."""

    folder: Path
    target: Location
    owner: dict[str, Any]
    files: DiskDict[Checksum]
    rewritten: dict[str, bytes | Path]

    @classmethod
    @contextmanager
    def of(cls, folder: Path, target: Location, recipe: str | None) -> Iterator["Mirror"]:
        if target.is_local and Path(target.url).resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{target} is inside the export itself. Give another `to:`.")
        named = {"recipe": recipe} if recipe else {}
        with temporary_file() as listing:
            try:
                with explaining_os_errors(folder):
                    if (document := read_description(folder)) is None:
                        raise ValueError
                    mirror = cls(folder, target, owner_of(document | named), DiskDict(), {EXPORT_FILE: listing})
                    document["counts"]["bytes"] = sum(map(mirror._add, read_files(folder)))
                with explaining_os_errors(listing):
                    pieces = (encoded_files(piece | mirror._rewritten_among(piece)) for piece in read_files(folder))
                    write_listing(listing, document, pieces, named)
                    mirror.files[EXPORT_FILE] = checksum_of(listing)
            except ValueError:
                raise MolmoAssetsError(f"{folder / EXPORT_FILE} is missing or damaged. Export it again.") from None
            yield mirror

    def _add(self, files: dict[str, Checksum]) -> int:
        """Returns their bytes at the destination."""
        for name in files:
            if not is_inside(name):
                raise MolmoAssetsError(f"{self.folder / EXPORT_FILE} lists {name}, outside it. Export it again.")
            if name.rpartition("/")[2] == "wdinfo.json":
                wdinfo = orjson.loads(_unchanged(self.folder / name, files[name]).read_bytes())
                root = str((self.target / name).parent)
                # Cosmos takes the bucket from its own config.
                content = json_bytes(wdinfo | {"root": root.split("/", 3)[3] if self.target.is_s3 else root})
                self.rewritten[name], files[name] = content, checksum_of_bytes(content)
        self.files.update(files.items())
        return sum(file["bytes"] for file in files.values())

    def _rewritten_among(self, files: dict[str, Checksum]) -> dict[str, Checksum]:
        return {name: self.files[name] for name in self.rewritten if name in files}

    def content(self, name: str) -> bytes | Path:
        with explaining_os_errors(self.folder / name):
            return self.rewritten.get(name) or _unchanged(self.folder / name, self.files[name])

    def is_listed(self, fetch: Fetch = Location.copy_to) -> bool:
        """Whether the destination has its export.json."""
        with temporary_file() as copy:
            found = fetch(self.target / EXPORT_FILE, copy)
            return found is not None and checksum_of(found) == self.files[EXPORT_FILE]


@contextmanager
def temporary_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="molmo-assets-upload-") as folder:
        yield Path(folder, EXPORT_FILE)


@contextmanager
def journal_file(owner: dict[str, Any], files: Iterable[tuple[str, str | None]]) -> Iterator[Path]:
    with temporary_file() as path:
        with explaining_os_errors(path):
            write_listing(path, {"owner": owner}, map(encoded_files, map(dict, batched(files, _NAMES_AT_ONCE))))
        yield path


def holds_a_complete_export(target: Location, fetch: Fetch = Location.copy_to) -> bool:
    with temporary_file() as copy, suppress(ValueError):
        return bool((found := fetch(target / EXPORT_FILE, copy)) and next(read_listing(found)).get("complete"))
    return False


def earlier_files(target: Location, owner: dict[str, Any], fetch: Fetch = Location.copy_to) -> DiskDict[str | None]:
    """The names that earlier uploads of this export may have written, with their checksums where those are sure."""
    files = DiskDict[str | None]()
    for name in (EXPORT_FILE, JOURNAL):
        with temporary_file() as copy:
            if (path := fetch(target / name, copy)) is None:
                continue
            files.update((each, None) for each in files)  # A journal overrules export.json.
            try:
                found = _read_into(files, path, target / name)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise UsageError(f"{target / name} is damaged, or is not from molmo-assets. {REMEDY}") from None
        for aspect in (aspect for aspect in owner if found.get(aspect) != owner[aspect]):
            raise UsageError(
                f"{target} holds another export: its {aspect} is {found.get(aspect)}, not {owner[aspect]}. {REMEDY}"
            )
    return files


def _read_into(files: DiskDict[str | None], copy: Path, original: Location) -> dict[str, Any]:
    """Returns the owner."""
    is_journal, stored = original.name == JOURNAL, dict[str, Any]()
    for part in read_listing(copy):
        stored |= part
        if stored["format_version"] > FORMAT_VERSION:
            raise FatalError(f"{original} is from a later release. Upgrade molmo-assets.")
        files.update((name, each if is_journal else each["sha256"]) for name, each in part.get("files", {}).items())
    if is_journal:
        return dict(stored["owner"])
    files[EXPORT_FILE] = checksum_of(copy)["sha256"]
    return owner_of(stored)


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
