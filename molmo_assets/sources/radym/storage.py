"""Files on a disk or in object storage. A location is an absolute path or a URL, as a string."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from molmo_assets.core.errors import (
    BadEpisode,
    MolmoAssetsError,
    Reason,
    UsageError,
    is_machine_fault,
    is_software_fault,
    reader_error,
)
from molmo_assets.io.storage import Location

_BLOCK_BYTES = 1 << 20
"""Read ahead in a remote zip: several frames. The library's default would fetch most zips whole."""


def is_url(location: str) -> bool:
    return "://" in location


def location_of(given: str | os.PathLike[str]) -> str:
    return Location.of(os.fspath(given) or ".").url


@contextmanager
def reading(location: str, reason: Reason) -> Iterator[None]:
    """Names the file in any failure. Only a fault of the data is a BadEpisode."""
    try:
        yield
    except MolmoAssetsError:
        raise
    except FileNotFoundError:
        raise BadEpisode(reason, f"{location} does not exist.") from None
    except Exception as error:  # Parsers and network clients each raise kinds of their own.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if is_software_fault(error):
            raise reader_error(location, error) from error
        if is_url(location):
            advice = "Check the object, and the endpoint and credentials in storage_options."
            raise MolmoAssetsError(f"{location} cannot be read ({cause}). {advice}") from error
        if is_machine_fault(error):
            raise MolmoAssetsError(f"{location} cannot be read ({cause}). Check permissions and limits.") from error
        raise BadEpisode(reason, f"{location} is cut off or damaged ({cause}).") from None


@dataclass(frozen=True)
class Storage:
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For fsspec. They may hold secrets."""

    def entries(self, folder: str) -> dict[str, bool]:
        """Whether each thing in the folder is a folder, by name. Hidden ones are left out."""
        with reading(folder, Reason.VIDEO_MISSING):
            if is_url(folder):
                listed = self._remote(folder).ls(folder, detail=True)
                # Some tools mark a folder with an empty object whose name ends in a slash: that leaves no name.
                found = {each["name"].rpartition("/")[2]: each["type"] == "directory" for each in listed}
            else:
                with os.scandir(folder) as scan:
                    found = {entry.name: entry.is_dir() for entry in scan}
        return {name: is_folder for name, is_folder in found.items() if name and not name.startswith(".")}

    def exists(self, location: str) -> bool:
        """A link that leads nowhere counts, so that reading it reports the loss."""
        with reading(location, Reason.VIDEO_MISSING):
            return bool(self._remote(location).exists(location)) if is_url(location) else os.path.lexists(location)

    def read(self, location: str) -> bytes:
        return bytes(self._remote(location).cat_file(location)) if is_url(location) else Path(location).read_bytes()

    def open_zip(self, location: str) -> zipfile.ZipFile:
        if is_url(location):
            return zipfile.ZipFile(self._remote(location).open(location, "rb", block_size=_BLOCK_BYTES))
        return zipfile.ZipFile(location)

    def _remote(self, url: str) -> Any:
        """Asked for each time: a client does not survive a fork, and fsspec keeps one for each process."""
        import fsspec

        try:
            return fsspec.filesystem(url.partition("://")[0], **{"use_listings_cache": False, **self.options})
        except ImportError as error:
            advice = "In the checkout, run: pip install '.[s3]'" if url.startswith("s3") else f"{error}."
            raise UsageError(f"{url}: reading it needs another package. {advice}") from None
