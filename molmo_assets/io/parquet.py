"""Parquet files that carry their format version."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from molmo_assets.core.errors import is_machine_fault
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.io.files import replacing

_ROWS_PER_GROUP = 65_536
_DAMAGE = (OSError, pa.ArrowException, ValueError)


def versioned(schema: pa.Schema, version: int = FORMAT_VERSION) -> pa.Schema:
    return schema.with_metadata({"format_version": str(version)})


def described(*columns: tuple[str, pa.DataType, str], version: int = FORMAT_VERSION) -> pa.Schema:
    fields = (pa.field(name, kind, metadata={"description": about}) for name, kind, about in columns)
    return versioned(pa.schema(fields), version)


def write_rows(target: Path, rows: Sequence[dict[str, Any]], schema: pa.Schema) -> None:
    write_tables(target, [pa.Table.from_pylist(rows, schema)], schema)


def write_tables(target: Path, tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    with table_writer(target, schema) as writer:
        for table in tables:
            writer.add(table)


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns)


def is_readable(path: Path) -> bool:
    """Only reading a file whole shows damage."""
    try:
        read_table(path)
    except _DAMAGE:
        return False
    return True


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Around reading a file that a receipt watches. Decay may have left its size and time as they were."""
    try:
        yield
    except _DAMAGE as error:
        if is_machine_fault(error):
            raise
        raise damage_in(path) from None


class TableWriter:
    """Gathers small tables into row groups that are worth reading."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._held: list[pa.Table] = []
        self._held_rows = 0

    def add(self, table: pa.Table) -> None:
        self._held.append(table.cast(self._writer.schema))
        self._held_rows += len(table)
        if self._held_rows >= _ROWS_PER_GROUP:
            self.flush()

    def flush(self) -> None:
        if self._held_rows:
            self._writer.write_table(pa.concat_tables(self._held).combine_chunks())
        self._held, self._held_rows = [], 0


@contextmanager
def table_writer(target: Path, schema: pa.Schema) -> Iterator[TableWriter]:
    with (
        replacing(target) as partial,
        pq.ParquetWriter(partial, schema, compression="zstd", write_page_checksum=True) as parquet,
    ):
        writer = TableWriter(parquet)
        yield writer
        writer.flush()
