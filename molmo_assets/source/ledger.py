"""The record of which files each package of a shard holds, and so of what is still to fetch."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from molmo_assets.files import fingerprint, read_document, write_document
from molmo_assets.source.layout import Package, camera_of_video

Contents = dict[str, int]
"""Size by path, in tar order, of every file in a package: also of cameras that were not kept."""


def is_wanted(path: str, cameras: Collection[str] | None) -> bool:
    camera = camera_of_video(PurePosixPath(path).name)
    return cameras is None or camera is None or camera in cameras


def size_to_expect(path: str, shipped_size: int) -> int | None:
    """Only videos keep their size: h5 files gain masks and stats."""
    return shipped_size if path.endswith(".mp4") else None


def is_present(path: Path, size: int | None) -> bool:
    try:
        found = path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return False
    return size is None or found == size


@dataclass(frozen=True)
class Ledger:
    """One shard's receipts: a file for each package, written once that package is whole on disk."""

    root: Path
    """The folder in the official layout that the packages are unpacked into."""
    folder: Path
    content: str
    """The shard's hash. Receipts of other content belong to an earlier upload."""

    def receipt(self, package: Package) -> Path:
        name = fingerprint(package.part, package.path, package.offset, package.size)
        return self.folder / self.content[:24] / f"{name}.json"

    def contents(self, package: Package) -> Contents | None:
        receipt = read_document(self.receipt(package))
        return dict(receipt["files"]) if receipt else None

    def record(self, package: Package, contents: Contents) -> None:
        fields = {"package": package.name, "folder": str(package.folder), "files": contents}
        write_document(self.receipt(package), fields)

    def lacks(self, package: Package, path: str, size: int) -> bool:
        return not is_present(self.root / package.folder / path, size_to_expect(path, size))

    def missing(self, packages: Sequence[Package], cameras: Collection[str] | None) -> list[Package]:
        is_begun = self.folder.exists()
        return [package for package in packages if not (is_begun and self._is_whole(package, cameras))]

    def _is_whole(self, package: Package, cameras: Collection[str] | None) -> bool:
        contents = self.contents(package)
        return contents is not None and not any(
            is_wanted(path, cameras) and self.lacks(package, path, size) for path, size in contents.items()
        )

    def earlier_uploads(self) -> list[Path]:
        return [upload for upload in self.folder.glob("*/") if upload.name != self.content[:24]]

    def retire_earlier_uploads(self, moved: Collection[str]) -> None:
        """Removes what an earlier upload of the shard left, but not packages that `moved` to another shard."""
        for upload in self.earlier_uploads():
            for receipt in filter(None, map(read_document, upload.glob("*.json"))):
                if receipt["package"] not in moved:
                    for path in receipt["files"]:
                        (self.root / receipt["folder"] / path).unlink(missing_ok=True)
            shutil.rmtree(upload)
