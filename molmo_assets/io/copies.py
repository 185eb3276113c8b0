"""A file behind a URL, kept on disk and fetched again only when it has changed."""

from pathlib import Path

import requests

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import FatalError, MolmoAssetsError, explaining_os_errors
from molmo_assets.io.files import replacing
from molmo_assets.io.storage import Location
from molmo_assets.io.storage_faults import Missing

_TIMEOUT_S = 30


def local_copy(location: Location, cache: Path) -> Path:
    """While the original cannot be had, an earlier copy serves."""
    if location.is_local:
        if not Path(location.url).is_file():
            raise Missing(f"{location} is not a file. Check the path.")
        return Path(location.url)
    earlier = list((folder := cache / fingerprint(location.url)).glob("[!.]*"))
    try:
        with explaining_os_errors(folder):
            copy = (_from_the_web if location.protocol in ("http", "https") else _from_a_store)(location, folder)
    except MolmoAssetsError:
        if not earlier:
            raise
        return earlier[0]
    for each in set(earlier) - {copy}:
        each.unlink(missing_ok=True)
    return copy


def _from_a_store(location: Location, folder: Path) -> Path:
    copy = folder / fingerprint(str(location.attempt(lambda fs, url: fs.checksum(url), tries=3)))
    if not copy.exists():
        with replacing(copy) as partial:
            location.attempt(lambda fs, url: fs.get_file(url, str(partial)))
    return copy


def _from_the_web(location: Location, folder: Path) -> Path:
    """Not by fsspec, which would need aiohttp for it."""
    try:
        with requests.get(location.url, stream=True, timeout=_TIMEOUT_S) as response:
            if not response.ok:
                raise MolmoAssetsError(f"{location}: the server answers {response.status_code}. Check the URL.")
            version = [response.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Length")]
            if not (copy := folder / fingerprint(version)).exists():
                with replacing(copy) as partial, partial.open("wb") as file:
                    file.writelines(response.iter_content(1 << 20))
            return copy
    except requests.RequestException as error:
        raise FatalError(
            f"{location} cannot be fetched ({type(error).__name__}). Check the URL, the network and any proxy."
        ) from None
