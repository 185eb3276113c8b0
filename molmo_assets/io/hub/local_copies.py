"""What `hf download` has left of a repo on this machine, in its cache or in a `--local-dir`. It is only read."""

import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import orjson

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.hub.files import HubFile

_log = logging.getLogger("molmo_assets")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CLOCK_SLACK_S = 1


@dataclass(frozen=True)
class _Cache:
    """`blobs/` has files under their hashes, and `snapshots/<commit>/` has links to those."""

    records: Path
    main: str | None = None
    """The commit of the one snapshot that the user has pointed at."""

    def commit(self, revision: str) -> str | None:
        found = self.main if self.main and revision == "main" else revision
        with suppress(OSError, ValueError):
            found = (self.records / "refs" / found).read_text().strip()
        return found if _COMMIT.fullmatch(found) and os.path.isdir(self.records / "snapshots" / found) else None  # noqa: PTH112

    def held(self, commit: str) -> Iterator[HubFile]:
        root = self.records / "snapshots" / commit
        for link in (path for path in root.rglob("*") if path.is_symlink() and path.is_file()):
            yield HubFile(link.relative_to(root).as_posix(), link.stat().st_size, link.readlink().name)

    def candidates(self, commit: str, file: HubFile) -> Iterator[tuple[Path, bool]]:
        yield self.records / "blobs" / file.content, True
        if not (path := self.records / "snapshots" / commit / file.path).is_symlink():
            yield path, True  # A file system without links has no blobs.


class _Note(NamedTuple):
    commit: str
    content: str
    written_at: float


@dataclass(frozen=True)
class _LocalDir:
    """The repo's own layout, with a note on each file under `.cache/`."""

    root: Path

    @property
    def records(self) -> Path:
        return self.root / ".cache" / "huggingface"

    def commit(self, revision: str) -> str | None:
        """No note says which branch was asked for."""
        notes = (note for _, note in self._notes() if revision in ("main", note.commit))
        return max(((note.written_at, note.commit) for note in notes), default=(0, None))[1]

    def held(self, commit: str) -> Iterator[HubFile]:
        for path, note in self._notes():
            if note.commit == commit and (self.root / path).is_file():
                yield HubFile(path, (self.root / path).stat().st_size, note.content)

    def candidates(self, commit: str, file: HubFile) -> Iterator[tuple[Path, bool]]:
        path, note = self.root / file.path, self._note(file.path)
        if note is None or path.stat().st_mtime > note.written_at + _CLOCK_SLACK_S:
            yield path, False
        elif note.content == file.content:
            yield path, True

    def _notes(self) -> Iterator[tuple[str, _Note]]:
        for file in (folder := self.records / "download").rglob("*.metadata"):
            if note := self._note(path := file.relative_to(folder).as_posix().removesuffix(".metadata")):
                yield path, note

    def _note(self, path: str) -> _Note | None:
        with suppress(OSError, ValueError):
            commit, content, written_at = (self.records / "download" / f"{path}.metadata").read_text().split()
            return _Note(commit, content, float(written_at))
        return None


@dataclass(frozen=True)
class LocalCopies:
    repo: str
    local_dir: Path | None = None
    """Looked in before the usual cache."""
    checksums: Path | None = None
    """A folder that remembers what hashing has shown, so that no shard is hashed twice."""
    only_glances: bool = False
    """For estimates: a copy of the right size passes, unless it is known to be wrong."""

    def __post_init__(self) -> None:
        if self.local_dir and not self.local_dir.is_dir():
            raise UsageError(f"local_dir: {self.local_dir} is not a folder. Give the one that `hf download` filled.")

    @property
    def has_any(self) -> bool:
        return bool(self._places)

    def commit(self, revision: str) -> str | None:
        return next(filter(None, (place.commit(revision) for place in self._places)), None)

    def tree(self, commit: str) -> list[HubFile] | None:
        """All the repo's files. Only a recent `hf download` keeps that list, and not if it was given one file."""
        for place in self._places:
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                stored = orjson.loads((place.records / "trees" / f"{commit}.json").read_bytes())
                if stored["format_version"] == 1:
                    entries = stored["files"].items()
                    return [HubFile(path, of["size"], of.get("lfs_sha256") or of["blob_id"]) for path, of in entries]
        return None

    def held(self, commit: str) -> list[HubFile]:
        return list({file.path: file for place in self._places[::-1] for file in place.held(commit)}.values())

    def find(self, commit: str, file: HubFile, *, is_doubted: bool = False) -> Path | None:
        """A copy with the listed content. `hf`'s word is taken for a large one, of which little may be read."""
        for place in self._places:
            with suppress(OSError):
                for path, is_vouched_for in place.candidates(commit, file):
                    if path.is_file() and self._matches(path, file, is_vouched_for, is_doubted or not file.is_large):
                        return path
        return None

    def command(self, commit: str, paths: Sequence[str]) -> str:
        """The one that brings these files."""
        place = self._places[0] if self.local_dir else None
        options = ["--local-dir", str(place.root)] if isinstance(place, _LocalDir) else []
        options += ["--cache-dir", str(place.records.parent)] if isinstance(place, _Cache) else []
        return shlex.join(["hf", "download", self.repo, *paths, "--repo-type=dataset", "--revision", commit, *options])

    @cached_property
    def _places(self) -> list[_Cache | _LocalDir]:
        from huggingface_hub.constants import HF_HUB_CACHE

        usual = self._caches_in(Path(os.environ.get("HF_HUB_CACHE") or HF_HUB_CACHE).expanduser())
        if (given := self.local_dir) is None:
            return [*usual]
        if given.parent.name == "snapshots" and _COMMIT.fullmatch(given.name):  # The path that `hf download` prints.
            return [_Cache(given.parents[1], given.name), *usual]
        own = [_Cache(given)] if (given / "snapshots").is_dir() else self._caches_in(given)
        return [*own, *usual] if own else [_LocalDir(given), *usual]

    def _caches_in(self, root: Path) -> list[_Cache]:
        """A folder is named as the repo was typed, and the hub ignores letter case."""
        name = f"datasets--{self.repo.replace('/', '--')}".lower()
        with suppress(OSError):
            return [_Cache(folder) for folder in sorted(root.iterdir()) if folder.name.lower() == name]
        return []

    def _matches(self, path: Path, file: HubFile, is_vouched_for: bool, must_hash: bool) -> bool:
        found = path.stat()
        name = fingerprint(os.fsencode(path).hex(), found.st_mtime_ns, file.content)
        memo = self.checksums / f"{name}.json" if self.checksums else None
        if found.st_size != file.size:
            return False
        known = read_document(memo) if memo else None
        if known and not (must_hash and known["matches"]):
            return bool(known["matches"])
        if self.only_glances or (is_vouched_for and not must_hash):
            return True
        if not (matches := file.has_the_bytes_of(path)):
            _log.warning("%s is not the hub's %s: its checksum differs. It is passed over.", path, file.path)
        if memo and not (matches and is_vouched_for):
            with suppress(OSError):
                write_document(memo, {"matches": matches})
        return matches


def advice_on_packed(folder: Path) -> str | None:
    """For a folder that is given as houses, and holds the hub's shards."""
    if any(folder.glob("*/*_shards/*.tar")) or any(folder.glob("snapshots/*/*/*_shards/*.tar")):
        return "It holds packed shards, as from `hf download`. Name their repo, and give this folder as `local_dir`."
    return None
