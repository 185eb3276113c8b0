"""`catalog save` and `source.catalog`: what a home has scouted, in one file for other homes.

It is a zip of the home's own tables. Their names hold the hash of the shard that they were made from, so an entry is
found only for that content.
"""

import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import pyarrow as pa
from filelock import Timeout

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.engine.job import Job
from molmo_assets.engine.raw_store import RawStore, stores_of
from molmo_assets.engine.shards import Shard
from molmo_assets.io.copies import local_copy
from molmo_assets.io.documents import document_bytes, parse_document, write_document
from molmo_assets.io.files import replacing
from molmo_assets.io.home import Home
from molmo_assets.io.storage import Location
from molmo_assets.pipeline.selecting.columns import ShardColumns

_INDEX = "catalog.json"
_KEPT = "scouted/*/*/*/*.parquet", "scouted/*/*/*/*.disordered", "columns/*/*/*/*.parquet"
_MOST_ENTRY_BYTES = 256 << 20
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError


def save_catalog(home: Home, target: Location) -> dict[str, int]:
    """A folder's findings are left out: its shards are named by times of change, which no other machine shares."""
    stores = (store for store in stores_of(home) if store.revision is not None)
    found = [(store, file) for store in stores for pattern in _KEPT for file in store.state.glob(pattern)]
    # Where two revisions have the same shard, the larger table stands.
    files = {_name_of(*each): each[1] for each in sorted(found, key=lambda each: each[1].stat().st_size)}
    counts = Counter[str]()
    for name, file in list(files.items()):
        if PurePosixPath(name).parts[1] == "scouted" and file.suffix == ".parquet":
            if (scouted := PackageTable(file, SCOUTED)).notes:
                counts.update(shards=1, packages=len(scouted.notes), episodes=len(scouted.table))
            else:
                del files[name]
    if not counts:
        raise UsageError(f"{home.root} has scouted no repo. Use `molmo-assets catalog scout RECIPE` first.")
    if target.is_local and Path(target.url).exists() and not _is_a_catalog(Path(target.url)):
        raise UsageError(f"{target} exists, and is no saved catalog. Give the name of a new file.")
    with explaining_os_errors(target.url), _writing(target, home) as path:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_INDEX), document_bytes(counts))
            for name, file in sorted(files.items()):
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
        return {**counts, "bytes": path.stat().st_size}


@contextmanager
def _writing(target: Location, home: Home) -> Iterator[Path]:
    if target.is_local:
        with replacing(Path(target.url)) as partial:
            yield partial
    else:
        with tempfile.TemporaryDirectory(dir=home.state) as scratch:
            yield (path := Path(scratch, "catalog"))
            target.write(path)


def _is_a_catalog(path: Path) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, _INDEX).exists()


def _name_of(store: RawStore, file: Path) -> str:
    return f"{store.format}/{file.relative_to(store.state).as_posix()}"


class SavedCatalog:
    """The recipe's `source.catalog`, if it has one. It is not opened until something is asked of it."""

    def __init__(self, job: Job) -> None:
        self.job, self.label = job, f"{job.recipe.label}: source.catalog"
        self._adopted: set[Shard] = set()
        self._copy: Path | None = None

    def adopt(self, shard: Shard) -> bool:
        """Adds what the home lacks of the shard, whose lock the caller has. Returns whether there was any."""
        paths = self.job.paths
        if not self.covers(shard) or paths.disproved_mark(shard).exists():
            return False
        # The mark goes first: without it, the rows would be trusted.
        if self._has(mark := paths.full_scan_mark(shard)) and not mark.exists():
            write_document(mark, {})
        tables = PackageTable(paths.scouted_file(shard), SCOUTED), *ShardColumns(self.job, shard).tables.values()
        return sum(self._fill(table) for table in tables if self._has(table.path)) > 0

    def adopt_with_lock(self, shard: Shard) -> bool:
        """It passes over a shard that a run is working on, since `plan` must not wait for that."""
        if self.covers(shard) and shard not in self._adopted:
            with suppress(Timeout), self.job.lock(shard.key).acquire(blocking=False):
                self._adopted.add(shard)
                return self.adopt(shard)
        return False

    def covers(self, shard: Shard) -> bool:
        return self._has(self.job.paths.scouted_file(shard))

    def remarks(self) -> Iterator[str]:
        if not self.job.recipe.source.catalog:
            return
        folders = {PurePosixPath(name).parent for name in self._archive.namelist()}
        lacking = [shard for shard in self.job.listed if not self.covers(shard)]
        names = (_name_of(self.job.store, self.job.paths.scouted_file(shard)) for shard in lacking)
        changed = sum(PurePosixPath(name).parent in folders for name in names)
        if lacking:
            why = f"; {changed:,} of those had other content when it was made" if changed else ""
            yield f"source.catalog lacks {len(lacking):,} of the {len(self.job.listed):,} shards{why}."

    def _has(self, file: Path) -> bool:
        return bool(self.job.recipe.source.catalog) and _name_of(self.job.store, file) in self._archive.NameToInfo

    def _fill(self, own: PackageTable) -> bool:
        with tempfile.NamedTemporaryFile() as copy:
            Path(copy.name).write_bytes(self._read(self._archive, name := _name_of(self.job.store, own.path)))
            saved = PackageTable(Path(copy.name), own.schema)
        if not saved.notes and "source" in own.schema.names:
            raise self._damaged(f"{name} cannot be read")
        if "source" in own.schema.names:  # It may have been scouted from a copy of the repo.
            origin = pa.repeat(self.job.store.origin, len(saved.table))
            place = own.schema.get_field_index("source")
            saved.table = saved.table.set_column(place, own.schema.field(place), origin)
        return own.fill_from(saved)

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        try:
            location = Location.of(self.job.recipe.source.catalog or "")
            path = local_copy(location, self.job.home.state / "catalogs")
            self._copy = None if location.is_local else path
            with explaining_os_errors(path):
                archive = zipfile.ZipFile(path)
        except MolmoAssetsError as error:
            raise FatalError(f"{self.label}: {error}") from None
        except _DAMAGE:
            raise self._damaged("it is not a whole zip file") from None
        if _INDEX not in archive.NameToInfo or parse_document(self._read(archive, _INDEX), path) is None:
            raise self._damaged(f"it has no sound {_INDEX}")
        return archive

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        if archive.getinfo(name).file_size > _MOST_ENTRY_BYTES:
            raise self._damaged(f"{name} is larger than {_MOST_ENTRY_BYTES >> 20} MiB")
        try:
            return archive.read(name)
        except _DAMAGE:
            raise self._damaged(f"{name} is damaged") from None

    def _damaged(self, cause: str) -> FatalError:
        if self._copy:  # Else one that was spoilt on the way would be used until the original changes.
            self._copy.unlink(missing_ok=True)
        return FatalError(
            f"{self.label}: {self.job.recipe.source.catalog} is no catalog that this release can read: {cause}. "
            "Copy it again, make it with `molmo-assets catalog save`, or remove the key."
        )
