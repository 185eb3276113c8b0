"""Receipts: what a stage was asked for, what it counted, and which files it left."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.io.checksums import Digest, crc_of, has_digest
from molmo_assets.io.documents import REVISION, is_outdated, read_document, write_document


class Stamp(NamedTuple):
    """What a file must still be like. None accepts anything."""

    size: int | None = None
    modified_ns: int | None = None
    digest: Digest | None = None
    """With it, a file of another time passes if its content is the same, as in a home that was copied."""


def by_content(*paths: Path) -> dict[Path, Stamp]:
    return {path: stamp._replace(digest=crc_of(path)) for path, stamp in by_size_and_time(*paths).items()}


def by_size_and_time(*paths: Path) -> dict[Path, Stamp]:
    """For files that are cheap to make again, and that can be swapped without changing size."""
    return {path: Stamp(found.st_size, found.st_mtime_ns) for path in paths if (found := path.stat())}


@lru_cache(256)
def _is_unaltered(path: Path, _modified_ns: int, digest: Digest) -> bool:
    """Remembered, since every shard that shares a file asks."""
    return has_digest(path, digest)


@dataclass
class Outcome:
    counts: dict[str, int]
    outputs: dict[Path, Stamp]
    notes: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    batches: list["Step"] = field(default_factory=list)
    """Steps whose outputs are this one's too, where one list of them all would not fit in memory."""


@dataclass(frozen=True)
class Receipt:
    fingerprint: str
    counts: dict[str, int]
    notes: dict[str, Any]
    warnings: list[str]
    seconds: float
    result: str = ""
    """A fingerprint of what came out. Work that is redone for the same wish can end differently."""
    reused: bool = True
    """False when this call did the work."""


@dataclass(frozen=True)
class Step:
    """One stage's work on one shard, or a fan-in: the fingerprint wanted, and where its receipt is kept."""

    fingerprint: str
    stem: str | Path
    """Text, for the steps of shards: there are tens of thousands, and a Path costs more than reading a receipt."""
    home: Path

    def file(self, suffix: str) -> Path:
        return Path(f"{self.stem}.{suffix}")

    def receipt(self) -> Receipt | None:
        """The receipt, if it is for the fingerprint wanted. Its files may be gone: see `is_intact`."""
        fields = read_document(f"{self.stem}.receipt.json")
        return Receipt(**fields) if fields and fields.get("fingerprint") == self.fingerprint else None

    def is_intact(self, *, only_state: bool = False) -> bool:
        """`only_state` looks at the files beside the receipt alone."""
        # The list of files is kept apart, so that reading thousands of receipts stays quick.
        listing = read_document(self.file("outputs.json"))
        if listing is None:
            return False
        home, touched, files = str(self.home), {}, listing["files"]
        if only_state:
            own = str(self.stem).removeprefix(f"{home}/")
            files = {name: stamp for name, stamp in files.items() if name.startswith(own)}
        for name, (size, modified_ns, digest) in files.items():
            try:
                found = os.stat(name if name[0] == "/" else f"{home}/{name}")  # noqa: PTH116 (joining paths costs more)
            except (FileNotFoundError, NotADirectoryError):
                return False
            if modified_ns not in (None, found.st_mtime_ns):
                touched[name] = [found.st_mtime_ns, digest]
            if size not in (None, found.st_size) or (name in touched and digest is None):
                return False
        batches = (Step("", self.home / stem, self.home) for stem in listing.get("batches", ()))
        return (not touched or self._are_unaltered(touched)) and all(map(Step.is_intact, batches))

    def _are_unaltered(self, touched: dict[str, list[Any]]) -> bool:
        """Remembers what has passed, so that a file is read once for each time that it is touched."""
        passed = self.touched_files()
        try:
            if not all(
                passed.get(name) == seen or _is_unaltered(self.home / name, *seen) for name, seen in touched.items()
            ):
                return False
        except FileNotFoundError:
            return False
        with suppress(OSError):
            if passed != touched:
                write_document(self.file("passed.json"), {"files": touched})
        return True

    def touched_files(self) -> dict[str, list[Any]]:
        """Those with another time than in the receipt, which `is_intact` has read and passed."""
        return dict((read_document(self.file("passed.json")) or {"files": {}})["files"])

    def is_done(self) -> bool:
        return self.receipt() is not None and self.is_intact()

    def outdated_receipt(self) -> Receipt | None:
        """The receipt, if an earlier release wrote it."""
        return receipt if (receipt := self.receipt()) and is_outdated(receipt.notes) else None

    def outputs(self) -> dict[Path, Stamp]:
        listing = read_document(self.file("outputs.json")) or {"files": {}}
        return {self.home / name: Stamp(*stamp) for name, stamp in listing["files"].items()}

    def forget(self) -> None:
        """Its work is then due again."""
        self.file("receipt.json").unlink(missing_ok=True)

    def bring_up_to_date(self, work: Callable[[], Outcome]) -> Receipt:
        """The receipt goes first and comes back last, so a kill at any moment leaves the work undone."""
        with explaining_os_errors(self.home):
            if (receipt := self.receipt()) and self.is_intact():
                return receipt
            self.forget()
            began = time.perf_counter()
            outcome = work()
            return self.record(outcome, time.perf_counter() - began)

    def record(self, outcome: Outcome, seconds: float) -> Receipt:
        prefix = f"{self.home}{os.sep}"
        files = {str(path).removeprefix(prefix): tuple(stamp) for path, stamp in outcome.outputs.items()}
        batches = [str(step.stem).removeprefix(prefix) for step in outcome.batches]
        write_document(self.file("outputs.json"), {"files": files, **({"batches": batches} if batches else {})})
        result = fingerprint(files, outcome.notes)
        facts = outcome.counts, outcome.notes | REVISION, outcome.warnings
        receipt = Receipt(self.fingerprint, *facts, round(seconds, 3), result, reused=False)
        write_document(self.file("receipt.json"), {k: v for k, v in vars(receipt).items() if k != "reused"})
        return receipt
