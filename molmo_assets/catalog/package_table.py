"""What is known of a shard's episodes, which grows a package at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from molmo_assets.catalog.tables import read_episodes
from molmo_assets.core.errors import is_machine_fault
from molmo_assets.io.documents import REVISION, document_bytes, is_outdated, parse_document
from molmo_assets.io.parquet import write_tables
from molmo_assets.sources.packages import Package

Row = dict[str, Any]
_NOTES = b"packages"


def package_of(row: Mapping[str, Any]) -> str:
    """The name of the package that a catalog row came from."""
    return f"part{row['part']}/{row['package']}"


@dataclass(frozen=True)
class PackageRows:
    rows: list[Row]
    note: dict[str, Any]
    """About the package as a whole, which may have no rows."""


class PackageTable:
    """One parquet file, with the notes in its metadata, so that the two always agree."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.schema = path, schema
        self.table = schema.empty_table()
        self.notes: dict[str, dict[str, Any]] = {}
        try:
            table = read_episodes(path)
            if (stored := parse_document(table.schema.metadata[_NOTES], path)) and table.schema.equals(schema):
                self.notes, self.table = stored["notes"], table
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
            if is_machine_fault(error):  # Otherwise it is absent or damaged, and its work is redone.
                raise

    def lacking(self, packages: Iterable[Package]) -> list[Package]:
        return [package for package in packages if package.name not in self.notes]

    def outdated(self, packages: Iterable[Package]) -> list[Package]:
        """Those that an earlier release looked at."""
        return [package for package in packages if is_outdated(self.notes.get(package.name, REVISION))]

    def rows(self, packages: Iterable[Package]) -> list[Row]:
        """In the order of `packages`."""
        places = {package.name: place for place, package in enumerate(packages)}
        names = map(package_of, self.table.select(["part", "package"]).to_pylist())
        found = self.table.filter(pa.array([name in places for name in names], pa.bool_())).to_pylist()
        return sorted(found, key=lambda row: places[package_of(row)])

    def add(self, found: Mapping[str, PackageRows]) -> None:
        """The caller holds the shard's lock, and did so when it read the file."""
        rows = [row for row in self.table.to_pylist() if package_of(row) not in found]
        rows += [row for finding in found.values() for row in finding.rows]
        notes = {name: finding.note | REVISION for name, finding in found.items()}
        self._write(pa.Table.from_pylist(sorted(rows, key=package_of), self.schema), self.notes | notes)

    def fill_from(self, other: "PackageTable") -> bool:
        """Like `add`, for the packages that only `other` has. Returns whether there are any."""
        if other.notes.keys() <= self.notes.keys():
            return False
        table = other.table
        if self.notes:
            rows = self.table.to_pylist() + [row for row in table.to_pylist() if package_of(row) not in self.notes]
            table = pa.Table.from_pylist(sorted(rows, key=package_of), self.schema)
        self._write(table, other.notes | self.notes)
        return True

    def _write(self, table: pa.Table, notes: Mapping[str, dict[str, Any]]) -> None:
        self.notes = dict(sorted(notes.items()))
        metadata = self.schema.metadata | {_NOTES: document_bytes({"notes": self.notes})}
        self.table = table.replace_schema_metadata(metadata)
        write_tables(self.path, [self.table], self.schema.with_metadata(metadata))
