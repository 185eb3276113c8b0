"""The record of which files each package of a shard holds, and so of what is still to fetch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath

from molmo_assets.core.digests import fingerprint
from molmo_assets.io.checksums import has_digest
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.sources.packages import Package

Contents = dict[str, int]
"""Size by path, in their stored order, of every file in a package: also of cameras that were not kept."""


def remove_files(files: Collection[Path]) -> None:
    # Videos go last, so that no recording is ever left without them, or beside another upload's.
    for file in sorted(files, key=lambda file: file.suffix == ".mp4"):
        file.unlink(missing_ok=True)
    for house in {file.parent for file in files}:
        with suppress(OSError):
            house.rmdir()


@dataclass(frozen=True)
class DownloadLog(ABC):
    """One shard's receipts: a file for each package, written once that package is whole on disk.

    Each source that lives in a repo has its own kind, which knows what its files are by their paths.
    """

    root: Path
    """The folder that the packages are unpacked into."""
    folder: Path
    content: str
    """The shard's hash. Receipts of other content belong to an earlier upload."""
    is_strict: bool = False
    """Whether files are read, to find those that were altered. If not, sizes must do."""

    @abstractmethod
    def is_recording(self, path: str) -> bool: ...

    @abstractmethod
    def camera_of(self, path: str) -> str | None:
        """None for a file that is no video."""

    def is_episode_data(self, path: str) -> bool:
        """A package's other files, such as logs, may recur in other packages."""
        return self.is_recording(path) or self.camera_of(path) is not None

    def is_wanted(self, path: str, cameras: Collection[str] | None) -> bool:
        return cameras is None or self.camera_of(path) in (None, *cameras)

    def has_wrong_size(self, file: Path, size: int, shipped_size: int) -> bool:
        return size != shipped_size

    def receipt(self, package: Package) -> Path:
        name = fingerprint(package.part, package.path, package.offset, package.size)
        return self.folder / self.content[:24] / f"{name}.json"

    def second_fetch_mark(self, package: Package) -> Path:
        return self.receipt(package).with_suffix(".twice")

    def contents(self, package: Package) -> Contents | None:
        receipt = read_document(self.receipt(package))
        return dict(receipt["files"]) if receipt else None

    def crcs(self, package: Package) -> dict[str, int]:
        return dict((read_document(self.receipt(package)) or {"crcs": {}})["crcs"])

    def record(self, package: Package, contents: Contents, crcs: dict[str, int]) -> None:
        fields = {"package": package.name, "folder": str(package.folder), "files": contents, "crcs": crcs}
        write_document(self.receipt(package), fields)

    def lacks(self, package: Package, path: str, shipped_size: int, crc: int) -> bool:
        file = self.root / package.folder / path
        try:
            size = file.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return True
        if self.is_strict and self.is_episode_data(path):
            return not has_digest(file, crc)
        return self.has_wrong_size(file, size, shipped_size)

    def recorded_files(self) -> dict[PurePosixPath, str]:
        """The name of the package that each file of this upload came from."""
        receipts = filter(None, map(read_document, (self.folder / self.content[:24]).glob("*.json")))
        return {PurePosixPath(each["folder"], path): each["package"] for each in receipts for path in each["files"]}

    def missing(self, packages: Sequence[Package], cameras: Collection[str] | None) -> list[Package]:
        is_begun = self.folder.exists()
        return [package for package in packages if not (is_begun and self._is_whole(package, cameras))]

    def _is_whole(self, package: Package, cameras: Collection[str] | None) -> bool:
        receipt = read_document(self.receipt(package))
        return receipt is not None and not any(
            self.is_wanted(path, cameras) and self.lacks(package, path, size, receipt["crcs"][path])
            for path, size in receipt["files"].items()
        )

    def files_of(self, names: Collection[str]) -> Iterator[tuple[str, Path]]:
        """Of those packages, in any upload. Receipts outlive their files, and tell what fetching would bring."""
        for receipt in filter(None, map(read_document, self.folder.glob("*/*.json"))):
            if receipt["package"] in names:
                yield from ((receipt["package"], self.root / receipt["folder"] / name) for name in receipt["files"])

    def earlier_uploads(self) -> list[Path]:
        """The receipts of packages on disk that came from another upload of this shard."""
        uploads = (upload for upload in self.folder.glob("*/") if upload.name != self.content[:24])
        return [receipt for upload in uploads for receipt in upload.glob("*.json")]

    def retire(self, is_gone: Callable[[str], bool], *, keep_files: bool = False) -> None:
        """Forgets the packages of earlier uploads whose name `is_gone`, and removes their files."""
        for path in self.earlier_uploads():
            receipt = read_document(path)
            if receipt and is_gone(receipt["package"]):
                if not keep_files:
                    remove_files([self.root / receipt["folder"] / name for name in receipt["files"]])
                path.unlink(missing_ok=True)

    def retire_departed(self, listed: Iterable[Package], shard_id: int) -> None:
        """`listed` is the whole manifest. A package that moved to another shard is replaced from there."""
        shard_of = {package.name: package.shard_id for package in listed}
        self.retire(lambda name: name not in shard_of)
        self.retire(lambda name: shard_of[name] != shard_id, keep_files=True)


def download_log_of(source_format: str) -> type[DownloadLog]:
    """Without importing the source itself, which `status` cannot afford."""
    kind: type[DownloadLog] = import_module(f"molmo_assets.sources.{source_format}.download_log").DownloadLog
    return kind
