"""`verify`: an export's files against their checksums, and then as its trainer reads them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from molmo_assets.compute.executor import Executor, Result, Task, TaskFailure
from molmo_assets.core.digests import Checksum, sha256_of
from molmo_assets.core.errors import MolmoAssetsError, UsageError, is_software_fault, reader_error
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.names import NameSet
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.core.progress import Progress
from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.formats.description import EPISODES_FILE, ListedEpisodes
from molmo_assets.formats.registry import format_version, load_format
from molmo_assets.io.checksums import mark_as_suspect
from molmo_assets.io.export_file import Files, read_description, read_files
from molmo_assets.io.tars import Damage
from molmo_assets.pipeline.exporting.listed_files import is_inside, strays_in
from molmo_assets.recipe.settings import Export

_FILES_IN_A_TASK, _BYTES_IN_A_TASK = 256, 32 << 20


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


@dataclass(frozen=True)
class Changes:
    """What has not passed before, in an export that was published just now."""

    files: Iterable[Files]
    """To compare with their checksums."""
    bytes: int
    episodes: NameSet
    settled: NameSet
    """The paths of the fan-in's files that have passed."""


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
    folder: Path, report: Verification, executor: Executor, progress: Progress, changes: Changes | None = None
) -> None:
    """Without `changes`, it reads everything."""
    document, files, size = read_description(folder) or {}, 0, 0
    try:
        for piece in () if changes else read_files(folder):
            files, size = files + len(piece), size + sum(int(each["bytes"]) for each in piece.values())
            if not all(is_inside(name) and "sha256" in each for name, each in piece.items()):
                raise KeyError("files")
        report.files, report.bytes = report.files + files, report.bytes + size
        report.episodes += document["counts"]["episodes"]
        is_known = document["format"] in BUILT_IN["formats"]
        if document["layout_version"] > format_version(document["format"]) and is_known:
            raise UsageError(f"{folder} was written by a later release. Upgrade molmo-assets.")
    except (KeyError, TypeError, AttributeError, ValueError, FileNotFoundError):
        mark_as_suspect(folder / EXPORT_FILE)
        return report.note(folder / EXPORT_FILE, "altered", "it is damaged, so nothing else can be checked.")
    if not is_known:
        report.warnings.append(f"{folder}: its format, {document['format']}, is unknown. Only checksums are checked.")
    if not document.get("complete"):
        report.warnings.append(f"{folder} is incomplete: {EXPORT_FILE} names the shards that are missing.")

    problems_before, bad = len(report.problems), set()
    progress.begin("verify", changes.bytes if changes else size, "bytes")
    for task, problems in _paired(
        executor, _compare_all, _tasks(folder, changes.files if changes else read_files(folder))
    ):
        for name, checksum in task[1].items():
            if problem := ("unreadable", problems.cause) if isinstance(problems, TaskFailure) else problems.get(name):
                bad.add(folder / name)
                report.note(folder / name, *problem)
            progress.advance(int(checksum["bytes"]))
    for check, fault in _paired(executor, _run, _due_checks(folder, document, report, bad, changes)):
        if fault:
            report.note(check.files[0], "mispaired", fault.cause if isinstance(fault, TaskFailure) else fault)
    if doubted := [Path(each["file"]) for each in report.problems[problems_before:]]:
        # A home then no longer takes the export for up to date, and a mirror reads what is as new as its listing.
        for path in (folder / EXPORT_FILE, *doubted):
            mark_as_suspect(path)


def _paired(
    executor: Executor, function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[tuple[Task, Result | TaskFailure]]:
    """Only the tasks in flight are held."""
    sent, kept = tee(tasks)
    return ((next(kept), result) for result in executor.map(function, sent))


def _tasks(folder: Path, pieces: Iterable[Files]) -> Iterator[tuple[Path, Files]]:
    """Small files go together, since a task costs more than reading one."""
    held: Files = {}
    size = 0
    for name, checksum in (each for piece in pieces for each in piece.items()):
        held[name], size = checksum, size + int(checksum["bytes"])
        if len(held) == _FILES_IN_A_TASK or size >= _BYTES_IN_A_TASK:
            yield folder, held
            held, size = {}, 0
    if held:
        yield folder, held


def _due_checks(
    folder: Path, document: dict[str, Any], report: Verification, bad: set[Path], changes: Changes | None
) -> Iterator[Check]:
    try:
        for check in _checks(folder, document, report, changes):
            if bad.isdisjoint(check.files) and (not changes or changes.settled.lacking(list(map(str, check.files)))):
                yield check
    except Exception as error:  # Damaged metadata can trip a reader in any way.
        if isinstance(error, ImportError | NameError):  # These no metadata can cause.
            raise MolmoAssetsError(str(reader_error(str(folder), error))) from None
        if not bad:  # Otherwise the file at fault has been named already.
            report.note(folder, "mispaired", _explain(error))


def _checks(folder: Path, document: dict[str, Any], report: Verification, changes: Changes | None) -> Iterator[Check]:
    rows = pq.read_metadata(folder / EPISODES_FILE).num_rows
    expect(f"the number of rows in {EPISODES_FILE}", rows, document["counts"]["episodes"])
    if document["format"] not in BUILT_IN["formats"]:
        return  # Its checksums can be verified where the plug-in is not installed.
    # Only the keys that shape the layout: reading latents, for one, must not need torch.
    shaping = {key: document["settings"][key] for key in ("format", "frame_stride", "layout")}
    writer = load_format(Export.model_validate(shaping))
    if not changes:  # Publishing has just swept the folder.
        report.strays += map(folder.joinpath, strays_in(folder, writer.scanned))
    for group in document["groups"]:
        root = folder / group["folder"]
        report.warnings += writer.warnings(root, group)
        known = (changes.episodes, changes.settled) if changes else ()
        yield from writer.checks(root, group, ListedEpisodes(folder / EPISODES_FILE, group["folder"], *known))


def _compare_all(task: tuple[Path, Files]) -> dict[str, tuple[str, str]]:
    folder, files = task
    return {name: problem for name, checksum in files.items() if (problem := _compare(folder / name, checksum))}


def _compare(path: Path, checksum: Checksum) -> tuple[str, str] | None:
    expected = int(checksum["bytes"])
    try:
        if (size := path.stat().st_size) != expected:
            kind = "cut" if size < expected else "altered"
            return kind, f"it has {size:,} bytes, not {expected:,}."
        return None if sha256_of(path) == checksum["sha256"] else ("altered", "its checksum has changed.")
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
