"""What `select.from` names: a text file of episode ids, or a split of an export."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from molmo_assets.core.digests import sha256_of
from molmo_assets.core.errors import UsageError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.io.export_file import read_description

MAX_LIST_BYTES = 128 << 20
PLACE_COLUMNS = ("config", "split", "part", "shard_id", "house", "package")
_TABLE = "episodes.parquet"
_ID = re.compile(r"(?<![\w.])[0-9a-f]{16}(?!\w)")
_MANGLED_ID = re.compile(r"\W*(?=.*\d)([0-9a-f]{6,}|\d[.,\d]*e\+?\d+)\b")
_ID_COLUMN = re.compile(r"\W*episode[ _-]?id\W*")


@dataclass(frozen=True)
class EpisodeList:
    ids: list[str]
    """Each once. Those of an export that numbers them are in the order of their groups and numbers."""
    places: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By id, what a table says of where it is stored."""
    indexes: dict[str, int] = field(default_factory=dict)
    """By id, its `episode_index`."""


def read_episode_list(path: Path) -> EpisodeList:
    try:
        if (file := _file_of(path)).stat().st_size > MAX_LIST_BYTES:
            raise UsageError(f"select.from: {file} is larger than 128 MiB, so it is no list of ids. Check the path.")
        is_table = file.suffix.lower() == ".parquet"
        listed = _of_table(file) if is_table else EpisodeList(list(dict.fromkeys(_ids_in_text(file))))
    except OSError as error:
        below = sorted(each.parent for pattern in ("*", "*/*") for each in path.glob(f"{pattern}/{_TABLE}"))
        if splits := [*below[:5], *[path.parent] * (path.is_dir() and (path.parent / _TABLE).exists())]:
            raise UsageError(
                f"select.from: {path} is not one split of an export. Give {' or '.join(map(str, splits))}."
            ) from None
        raise UsageError(
            f"select.from: {error.filename or path}: {error.strerror}. Give a file of ids, or an export's split."
        ) from None
    if not listed.ids:
        raise UsageError(f"select.from: {file} holds no episode id. Write one on each line: 16 hex digits.")
    return listed


def digest_of_list(path: Path) -> str:
    """It does not fail, since other recipes of the home look at this one too."""
    with suppress(OSError):
        if _file_of(path).stat().st_size <= MAX_LIST_BYTES:
            return sha256_of(_file_of(path))
    return "unreadable"


def origin_of_list(path: Path) -> dict[str, Any]:
    """An export's `source` and `split`. Nothing for any other list, or if its export.json cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (file := _file_of(path)).name == _TABLE and (stated := read_description(file.parent)):
            return {"source": dict(stated["source"]), "split": str(stated["split"])}
    return {}


def _file_of(path: Path) -> Path:
    return path / _TABLE if path.is_dir() else path.with_name(_TABLE) if path.name == EXPORT_FILE else path


def _of_table(file: Path) -> EpisodeList:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from molmo_assets.io.parquet import read_table

    try:
        names = {"episode_id", "episode_index", "group", *PLACE_COLUMNS}.intersection(pq.read_schema(file).names)
        if "episode_id" not in names:
            raise UsageError(f"select.from: {file} has no column episode_id. Give an export's {_TABLE}.")
        rows = read_table(file, sorted(names)).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"select.from: {file} cannot be read ({error}). Copy it again.") from None
    if is_numbered := all(row.get("episode_index") is not None for row in rows):
        rows.sort(key=lambda row: (row.get("group") or "", row["episode_index"]))
    by_id = {str(row["episode_id"]).lower(): row for row in rows}
    for wrong in (each for each in by_id if not _ID.fullmatch(each)):
        raise UsageError(f"select.from: {file}: '{wrong[:40]}' is no episode id, which has 16 hex digits. Correct it.")
    return EpisodeList(
        list(by_id),
        by_id if names.issuperset(PLACE_COLUMNS[:-1]) else {},
        {episode_id: row["episode_index"] for episode_id, row in by_id.items() if is_numbered},
    )


def _ids_in_text(file: Path) -> Iterator[str]:
    """A title or a header may stand above the ids, and a note beside each. Any other line would be a lost episode."""
    content, has_begun = file.read_bytes(), False
    lines = content.decode(json.detect_encoding(content), errors="replace").lower().splitlines()
    for number, text in _cells(file, lines):
        found = set(_ID.findall(text))
        if len(found) > 1:
            raise UsageError(
                f"select.from: {file}, line {number}: it has several ids. Write one on each line, or give the "
                "columns a header that names one episode_id."
            )
        if found or _ID_COLUMN.fullmatch(text):
            has_begun = True
            yield from found
        elif (has_begun and re.search(r"\w", text)) or _MANGLED_ID.match(text[:80]):
            raise UsageError(
                f"select.from: {file}, line {number}: {text.strip()[:40]!r} is no episode id, which has 16 hex digits. "
                "Correct it, or start the line with #. A spreadsheet alters some ids unless their column is text."
            )


def _cells(file: Path, lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """With their line numbers: the lines without comments, or from a header of several columns on, the ids' own."""
    uncommented = ("" if line.lstrip().startswith("#") else line for line in lines)
    for number, line in enumerate(uncommented, 1):
        delimiter = "episode" in line and max(",;\t", key=line.count)
        names = line.split(delimiter) if delimiter and delimiter in line else []
        if (column := next((place for place, name in enumerate(names) if _ID_COLUMN.fullmatch(name)), None)) is None:
            yield number, line.partition("#")[0]
            continue
        yield number, names[column]
        rows = csv.reader(uncommented, delimiter=str(delimiter), skipinitialspace=True)
        try:
            for row in (row for row in rows if "".join(row).strip()):
                yield number + rows.line_num, "".join(row[column : column + 1]).strip() or "an empty cell"
        except csv.Error as error:
            raise UsageError(f"select.from: {file}, line {number + rows.line_num}: {error}. Correct it.") from None
