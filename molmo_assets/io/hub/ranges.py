"""Reads byte ranges of a hub file, from a copy on disk or else the hub, and resumes after any fault."""

import hashlib
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import requests
import urllib3

from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.io.files import replacing
from molmo_assets.io.hub.client import REDIRECTS, Hub, HubFile, Link
from molmo_assets.io.hub.retries import RetryPolicy, Transient

CHUNK_BYTES = 256 << 10
# A connection that gave this much has earned a fresh set of tries; a trickle has not.
_REAL_PROGRESS_BYTES = 16 << 10


class RemoteFile:
    """A file at one commit. Its link is resolved once and shared by all threads."""

    def __init__(self, hub: Hub, commit: str, file: HubFile) -> None:
        self.hub = hub
        self.commit = commit
        self.file = file
        self.bytes_read = 0
        """From the network."""
        self._link: Link | None = None
        self._copies: dict[bool, Path | None] = {}
        self._is_doubted = False
        self._lock = threading.Lock()

    def read_all(self) -> bytes:
        self.doubt()
        content = b"".join(self.chunks(0, self.file.size))
        self._require_listed(hashlib.sha256(content).hexdigest())
        return content

    def save(self, target: Path, on_chunk: Callable[[bytes], None] = lambda _: None) -> None:
        self.doubt()
        digest = hashlib.sha256()
        with (
            replacing(target) as partial,
            partial.open("wb") as file,
            closing(self.chunks(0, self.file.size)) as chunks,
        ):
            for chunk in chunks:
                on_chunk(chunk)
                digest.update(chunk)
                file.write(chunk)
            self._require_listed(digest.hexdigest())

    def is_saved_at(self, path: Path) -> bool:
        return path.is_file() and self.file.has_the_bytes_of(path)

    def local_copy(self) -> Path | None:
        with self._lock:
            if (is_doubted := self._is_doubted) not in self._copies:
                self._copies[is_doubted] = self.hub.local.find(self.commit, self.file, is_doubted=is_doubted)
            return self._copies[is_doubted]

    def doubt(self) -> None:
        """From now on, a copy on disk is read only if all of it has the listed checksum."""
        self._is_doubted = True

    def _require_listed(self, sha256: str) -> None:
        if self.file.is_large and sha256 != self.file.content:
            raise MolmoAssetsError(
                f"{self.file.path} arrived with another checksum than the hub lists. Check any proxy, and run again."
            )

    def chunks(self, start: int, end: int) -> Generator[bytes, None, None]:
        """The bytes from `start` up to, but not including, `end`."""
        if start < end > self.file.size:
            raise MolmoAssetsError(f"{self.file.path} is shorter than its manifest says. Pin an earlier revision.")
        if copy := self.local_copy():
            yield from _chunks_of(copy, start, end)
            return
        position, failures = start, 0
        while position < end:
            began_at = position
            try:
                with self._open(position, end) as response:
                    while position < end:
                        chunk = _next_chunk(response, min(CHUNK_BYTES, end - position))
                        position += len(chunk)
                        with self._lock:
                            self.bytes_read += len(chunk)
                        yield chunk
                    response.raw.release_conn()
            except Transient as fault:
                failures = 1 if position - began_at >= _REAL_PROGRESS_BYTES else failures + 1
                self.hub.retry_policy.wait_or_give_up(failures, fault, self.file.path)

    def forget(self, link: Link) -> None:
        """Has a link that was refused resolved again, unless that has happened already."""
        with self._lock:
            if self._link == link:
                self._link = None

    def link(self) -> Link:
        with self._lock:
            if self._link is None:
                self._link = self.hub.link(self.commit, self.file.path)
            return self._link

    def _open(self, start: int, end: int) -> requests.Response:
        link = self.link()
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response = self.hub.request("GET", link.url, headers, is_signed=link.is_signed)
        status, given = response.status_code, response.headers.get("Content-Range")
        is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
        expected = f"bytes {start}-{end - 1}/{self.file.size}"
        is_whole_file = start == 0 and str(end) == response.headers.get("Content-Length") == str(self.file.size)
        if is_plain and ((status == 206 and given == expected) or (status == 200 and is_whole_file)):
            return response
        response.close()
        if status == 200:
            raise Transient("the server, or a proxy on the way, ignores the Range header")
        if status == 206:
            raise Transient(f"the server sent '{given}' when asked for '{expected}' without encoding")
        if status in (*REDIRECTS, 400, 401, 403, 404, 410):
            self.forget(link)  # If access is what is lacking, resolving says so.
            raise Transient(f"the download link is refused ({status}), though it was renewed")
        raise self.hub.refusal(response, self.file.path)


class LinkRefused(Exception):
    """Only the process that has the token can get a new link."""


@dataclass(frozen=True)
class SignedLink:
    """All that a worker on another machine needs to read a file: no token, and no request to the hub."""

    url: str = field(repr=False)
    file: HubFile
    repo: str
    endpoint: str
    retry_policy: RetryPolicy

    @classmethod
    def of(cls, remote: RemoteFile) -> "SignedLink":
        return cls(remote.link().url, remote.file, remote.hub.repo, remote.hub.endpoint, remote.hub.retry_policy)


class LinkedFile(RemoteFile):
    def __init__(self, signed: SignedLink) -> None:
        # The hub has answered once, so a fault of the network is worth waiting out.
        super().__init__(
            Hub(signed.repo, signed.endpoint, None, signed.retry_policy, why_offline=None, _has_answered=True),
            "",
            signed.file,
        )
        self._link = Link(signed.url, is_signed=True)

    def forget(self, link: Link) -> None:
        raise LinkRefused


def _chunks_of(copy: Path, start: int, end: int) -> Generator[bytes, None, None]:
    with explaining_os_errors(copy), copy.open("rb") as file:
        file.seek(start)
        for position in range(start, end, CHUNK_BYTES):
            if len(chunk := file.read(size := min(CHUNK_BYTES, end - position))) < size:
                raise MolmoAssetsError(f"{copy} was cut short while it was read. Run again.")
            yield chunk


def _next_chunk(response: requests.Response, most: int) -> bytes:
    try:
        # `read1` hands over what has arrived, so a dropped connection loses none of it.
        chunk: bytes = response.raw.read1(most, decode_content=False)
    except urllib3.exceptions.ReadTimeoutError:
        raise Transient("the connection stalled") from None
    except (urllib3.exceptions.HTTPError, OSError):
        chunk = b""
    if not chunk:
        raise Transient("the connection broke")
    return chunk
