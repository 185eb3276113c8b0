"""Files on a disk or behind an fsspec URL, with retries, and errors that never show a credential."""

import os
import posixpath
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError, explaining_os_errors, is_disk_full, suggest
from molmo_assets.io.files import replacing
from molmo_assets.io.storage_faults import Missing, explain, is_transient

_T = TypeVar("_T")
TRIES, FIRST_WAIT_S = 7, 0.25
_S3_CREDENTIALS = ("key", "secret", "token", "profile", "anon")
# botocore tries each request twice, so that one failed part does not restart a large upload.
_S3_CONFIG = {"retries": {"mode": "standard", "total_max_attempts": 2}, "connect_timeout": 10, "read_timeout": 60}
_S3_PARTS = {"chunksize": 16 << 20, "max_concurrency": 2}
_S3_KEYS_IN_A_PAGE = 1000
_filesystems: dict[tuple[int, str], Any] = {}
"""By process. A forked child leaves its parent's alone: their event loop is gone, so even closing them stalls."""


@dataclass(frozen=True)
class Location:
    url: str
    """An absolute path, or a URL."""
    endpoint: str | None = field(default=None, repr=False)
    credentials: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, where: str | os.PathLike[str], endpoint: str | None = None, credentials: Mapping[str, Any] | None = None
    ) -> "Location":
        url = os.fspath(where).removeprefix("file://")
        if not url:
            raise UsageError("A location is empty. Give a path or a URL.")
        if "://" not in url:
            return cls(os.path.abspath(Path(url).expanduser()), endpoint, dict(credentials or {}))  # noqa: PTH100
        if re.search(r"://[^/]*:[^/]*@|\?", url):
            raise UsageError(
                f"A {url.partition('://')[0]}:// URL holds a password or a query, which would end up in logs and "
                "files. Give credentials through the environment or fsspec's configuration."
            )
        return cls(url.rstrip("/"), endpoint, dict(credentials or {}))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return self if name in ("", ".") else replace(self, url=f"{self.url.rstrip('/')}/{name}")

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0] if "://" in self.url else "file"

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_s3(self) -> bool:
        return self.protocol in ("s3", "s3a")

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "Location":
        """The top of a disk or a bucket is its own parent."""
        return self if "/" not in self.url.rpartition("://")[2] else replace(self, url=posixpath.dirname(self.url))

    def attempt(self, action: Callable[[Any, str], _T], tries: int | None = None) -> _T:
        """Calls `action(filesystem, url)` until it succeeds, or fails for good."""
        filesystem, failures = self._filesystem(), 0
        while True:
            try:
                return action(filesystem, self.url)
            except Exception as error:
                failures += 1
                if self.is_local or not is_transient(error) or failures >= (tries or TRIES):
                    raise explain(error, self.url, self._endpoint(), failures) from None
            time.sleep(FIRST_WAIT_S * 2 ** (failures - 1))

    def read(self) -> bytes | None:
        try:
            return self.attempt(lambda fs, url: bytes(fs.cat_file(url)))
        except Missing:
            return None

    def size(self) -> int | None:
        """None unless it is a file."""
        try:
            info = self.attempt(lambda fs, url: fs.info(url))
        except Missing:
            return None
        return int(info["size"] or 0) if info["type"] == "file" else None

    def children(self) -> list[str]:
        try:
            paths = self.attempt(lambda fs, url: fs.ls(url, detail=False))
        except Missing:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def copy_to(self, path: Path) -> Path | None:
        """None if it is absent."""

        def get(filesystem: Any, url: str) -> None:
            try:
                filesystem.get_file(url, str(path))
            except OSError as error:
                if is_disk_full(error):
                    error.filename = str(path)  # It is our disk that is full.
                raise

        try:
            self.attempt(get)
        except Missing:
            return None
        return path if path.is_file() else None

    def sizes(self) -> Iterator[tuple[str, int]]:
        """Of every file below this folder, by relative name. fsspec would hold them all, so it is the last resort."""
        with suppress(Missing), explaining_os_errors(self.url):
            if self.is_local:
                yield from _sizes_on_disk(self.url, "")
            elif self.is_s3:
                yield from self._sizes_in_bucket()
            else:
                prefix = self._filesystem()._strip_protocol(self.url).rstrip("/") + "/"
                for path, info in self.attempt(lambda fs, url: fs.find(url, detail=True)).items():
                    if path.startswith(prefix):
                        yield path.removeprefix(prefix), info["size"]

    def _sizes_in_bucket(self) -> Iterator[tuple[str, int]]:
        bucket, _, prefix = f"{self.url}/".partition("://")[2].partition("/")
        request = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": _S3_KEYS_IN_A_PAGE}
        while True:
            page = self.attempt(lambda fs, _: fs.call_s3("list_objects_v2", **request))
            yield from ((each["Key"].removeprefix(prefix), each["Size"]) for each in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def write(self, content: bytes | Path) -> None:
        """On a disk and in object stores, the file is whole or absent."""
        if self.is_local:
            with explaining_os_errors(self.url), replacing(Path(self.url)) as partial:
                shutil.copyfile(content, partial) if isinstance(content, Path) else partial.write_bytes(content)
            return
        if not self.is_s3:
            self.parent.attempt(lambda fs, url: fs.makedirs(url, exist_ok=True))
        if isinstance(content, Path):
            self.attempt(lambda fs, url: fs.put_file(str(content), url, **(_S3_PARTS if self.is_s3 else {})))
        else:
            self.attempt(lambda fs, url: fs.pipe_file(url, content))

    def remove(self) -> None:
        try:
            self.attempt(lambda fs, url: fs.rm_file(url))
        except Missing:
            return

    def _endpoint(self) -> str | None:
        from_environment = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return (self.endpoint or from_environment or None) if self.is_s3 else None

    def _options(self) -> dict[str, Any]:
        if not self.is_s3:
            return {} if self.is_local else dict(self.credentials)
        for name in self.credentials.keys() - set(_S3_CREDENTIALS):
            raise UsageError(f"{self}: its credentials have no field '{name}'. {suggest(name, _S3_CREDENTIALS)}")
        endpoint = {"endpoint_url": url} if (url := self._endpoint()) else {}
        return {**self.credentials, **endpoint, "config_kwargs": _S3_CONFIG}

    def _filesystem(self) -> Any:
        options, host = self._options(), self.url.rpartition("://")[2].partition("/")[0]
        environment = {name: value for name, value in os.environ.items() if self.is_s3 and name.startswith("AWS_")}
        key = os.getpid(), fingerprint(self.protocol, "" if self.is_s3 else host, repr(options), environment)
        if key not in _filesystems:
            _filesystems[key] = self._connect(options)
        return _filesystems[key]

    def _connect(self, options: dict[str, Any]) -> Any:
        import fsspec

        try:
            filesystem, _ = fsspec.core.url_to_fs(
                self.url, skip_instance_cache=True, use_listings_cache=False, **options
            )
        except ImportError as error:
            remedy = "Run: pip install 'molmo-assets[s3]'" if self.is_s3 else f"fsspec says: {error}"
            raise UsageError(f"{self}: {self.protocol}:// needs a package that is not installed. {remedy}") from None
        except Exception as error:
            if self.protocol not in fsspec.available_protocols():
                raise UsageError(f"{self}: fsspec knows no {self.protocol}://. Give a path, or s3://.") from None
            raise explain(error, self.url, self._endpoint(), 1) from None
        if self.is_s3:
            filesystem.retries = 1  # Its own five would multiply ours.
        return filesystem


def _sizes_on_disk(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    try:
        entries = os.scandir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    with entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _sizes_on_disk(entry.path, f"{prefix}{entry.name}/")
                continue
            size = 0  # A link that leads nowhere is still someone's.
            with suppress(OSError):
                size = entry.stat().st_size
            yield prefix + entry.name, size
