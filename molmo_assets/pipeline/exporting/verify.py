"""`verify`: an export's files against their checksums, and then as its trainer reads them."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.digests import Checksum, fingerprint, sha256_of
from molmo_assets.core.errors import MolmoAssetsError, UsageError, is_software_fault, reader_error
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.core.progress import Progress
from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.formats.description import EPISODES_FILE, read_exported_episodes
from molmo_assets.formats.registry import format_version, load_format
from molmo_assets.io.checksums import mark_as_suspect
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.tars import Damage
from molmo_assets.pipeline.exporting.standing import is_inside, strays_in
from molmo_assets.recipe.settings import Export


@dataclass
class Verification:
    files: int = 0
    bytes: int = 0
    episodes: int = 0
    problems: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    """Unlisted files that a trainer would read. While a recipe runs, they are shards not yet published."""

    def note(self, file: Path, kind: str, detail: str) -> None:
        self.problems.append({"file": str(file), "problem": kind, "detail": detail})

    def sentences(self) -> list[str]:
        return [f"{each['problem']}: {each['file']}: {each['detail']}" for each in self.problems]


def verify_all(folder: Path, executor: Executor, progress: Progress) -> tuple[list[Path], Verification]:
    """Every export in a folder that nothing is writing to."""
    exports, report = find_exports(folder), Verification()
    for export in exports:
        verify_export(export, report, executor, progress)
    for stray in report.strays:
        report.note(stray, "unlisted", f"a trainer would read it, but {EXPORT_FILE} does not list it.")
    for parent in sorted({export.parent for export in exports if export != folder}):
        for other in sorted(set(parent.glob("[!.]*/")) - set(exports)):
            if any(path.is_file() for path in other.rglob("*")):
                report.note(other / EXPORT_FILE, "missing", "without it, the files beside it cannot be checked.")
    return exports, report


def find_exports(folder: Path) -> list[Path]:
    """The folder itself, or else the splits, exports or recipes in it."""
    for depth in range(4):
        if found := sorted(path.parent for path in folder.glob("*/" * depth + EXPORT_FILE)):
            return found
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the folder of an export.")
    raise MolmoAssetsError(
        f"{folder / EXPORT_FILE} is missing: this is no export, or an unfinished one. Export it again."
    )


def verify_export(
    folder: Path, report: Verification, executor: Executor, progress: Progress, memory: Path | None = None
) -> None:
    """With a `memory` file, what passed before is read again only if its size or time has changed since."""
    document = read_document(folder / EXPORT_FILE) or {}
    try:
        files: dict[str, Checksum] = document["files"]
        files = {name: {"bytes": int(each["bytes"]), "sha256": each["sha256"]} for name, each in files.items()}
        report.bytes += sum(checksum["bytes"] for checksum in files.values())
        report.files, report.episodes = report.files + len(files), report.episodes + document["counts"]["episodes"]
        is_known = document["format"] in BUILT_IN["formats"]
        if document["layout_version"] > format_version(document["format"]) and is_known:
            raise UsageError(f"{folder} was written by a later release. Upgrade molmo-assets.")
        if not all(map(is_inside, files)):
            raise KeyError("files")
    except (KeyError, TypeError, AttributeError, ValueError):
        mark_as_suspect(folder / EXPORT_FILE)
        return report.note(folder / EXPORT_FILE, "altered", "it is damaged, so nothing else can be checked.")
    if not is_known:
        report.warnings.append(f"{folder}: its format, {document['format']}, is unknown. Only checksums are checked.")
    if not document.get("complete"):
        report.warnings.append(f"{folder} is incomplete: {EXPORT_FILE} names the shards that are missing.")

    passed = set((read_document(memory) or {}).get("passed", ())) if memory else set()
    stamps = {folder / name: _stamp(folder / name, checksum) for name, checksum in files.items()}
    due = {folder / name: checksum for name, checksum in files.items() if stamps[folder / name] not in passed}
    problems_before, bad = len(report.problems), set()
    progress.begin("verify", sum(checksum["bytes"] for checksum in due.values()), "bytes")
    for (path, checksum), problem in zip(due.items(), executor.map(_compare, due.items()), strict=True):
        if problem:
            bad.add(path)
            report.note(path, *(("unreadable", problem.cause) if isinstance(problem, TaskFailure) else problem))
        progress.advance(checksum["bytes"])
    _read_as_a_trainer(folder, document, report, executor, skip=bad, settled=stamps.keys() - due.keys())
    if doubted := [Path(each["file"]) for each in report.problems[problems_before:]]:
        # A home then no longer takes the export for up to date, and a mirror reads what is as new as its listing.
        for path in (folder / EXPORT_FILE, *doubted):
            mark_as_suspect(path)
    elif memory:
        write_document(memory, {"passed": list(stamps.values())})


def _read_as_a_trainer(
    folder: Path,
    document: dict[str, Any],
    report: Verification,
    executor: Executor,
    skip: set[Path],
    settled: set[Path],
) -> None:
    try:
        checks = [
            c for c in _checks(folder, document, report) if skip.isdisjoint(c.files) and not settled.issuperset(c.files)
        ]
    except Exception as error:  # Damaged metadata can trip a reader in any way.
        if isinstance(error, ImportError | NameError):  # These no metadata can cause.
            raise MolmoAssetsError(str(reader_error(str(folder), error))) from None
        if not skip:  # Otherwise the file at fault has been named already.
            report.note(folder, "mispaired", _explain(error))
        return
    for check, problem in zip(checks, executor.map(_run, checks), strict=True):
        if problem:
            report.note(check.files[0], "mispaired", problem.cause if isinstance(problem, TaskFailure) else problem)


def _checks(folder: Path, document: dict[str, Any], report: Verification) -> Iterator[Check]:
    by_group = defaultdict(list)
    for row in read_exported_episodes(folder / EPISODES_FILE):
        by_group[row["group"]].append(row)
    expect(f"the number of rows in {EPISODES_FILE}", sum(map(len, by_group.values())), document["counts"]["episodes"])
    if document["format"] not in BUILT_IN["formats"]:
        return  # Its checksums can be verified where the plug-in is not installed.
    # Only the keys that shape the layout: reading latents, for one, must not need torch.
    shaping = {key: document["settings"][key] for key in ("format", "frame_stride", "layout")}
    writer = load_format(Export.model_validate(shaping))
    report.strays += [folder / name for name in strays_in(folder, writer.scanned, document["files"])]
    for group in document["groups"]:
        root = folder / group["folder"]
        report.warnings += writer.warnings(root, group)
        yield from writer.checks(root, group, by_group[group["folder"]])


def _stamp(path: Path, checksum: Checksum) -> str | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return fingerprint(path.name, checksum, found.st_size, found.st_mtime_ns)


def _compare(task: tuple[Path, Checksum]) -> tuple[str, str] | None:
    path, expected = task
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            kind = "cut" if size < expected["bytes"] else "altered"
            return kind, f"it has {size:,} bytes, not {expected['bytes']:,}."
        return None if sha256_of(path) == expected["sha256"] else ("altered", "its checksum has changed.")
    except (FileNotFoundError, NotADirectoryError):
        return "missing", f"{EXPORT_FILE} lists it."
    except OSError as error:
        return "unreadable", f"{os.strerror(error.errno or 0)}."


def _run(check: Check) -> str | None:
    try:
        check.run()
    except Exception as error:  # As above.
        if is_software_fault(error):
            raise MolmoAssetsError(f"Its checksum is right, but {reader_error(str(check.files[0]), error)}") from None
        return _explain(error)
    return None


def _explain(error: Exception) -> str:
    return (
        f"{error}." if isinstance(error, Mismatch | Damage) else f"it cannot be read ({type(error).__name__}: {error})."
    )
