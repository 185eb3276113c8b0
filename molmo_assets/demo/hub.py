"""A stand-in for the hub on loopback: commits, paged file lists, and signed links on a second port."""

import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

from molmo_assets.core.digests import sha256_of

_ROUTE = re.compile(
    r"/(api/)?datasets/(?P<repo>[^/]+/[^/]+)(/(?P<verb>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


@dataclass(frozen=True)
class Served:
    name: str
    path: Path
    size: int
    sha256: str

    @property
    def is_large(self) -> bool:
        return self.name.endswith((".tar", ".parquet", ".mp4"))

    @property
    def etag(self) -> str:
        """For a small file it is git's hash."""
        if self.is_large:
            return self.sha256
        return hashlib.sha1(b"blob %d\0%b" % (self.size, self.path.read_bytes())).hexdigest()

    def entry(self) -> dict[str, Any]:
        large = {"lfs": {"oid": self.sha256, "size": self.size, "pointerSize": 134}} if self.is_large else {}
        return {"type": "file", "path": self.name, "size": self.size, "oid": self.etag[:40], **large}


class LoopbackHub:
    def __init__(self, repo: str, folder: Path, handler: "type[Handler] | None" = None) -> None:
        self.repo = repo
        self.page_size = 1000
        self.link_generation = 0
        """Raise it to expire every link given so far."""
        self.commits: dict[str, dict[str, Served]] = {}
        self.branches: dict[str, str] = {}
        self.traffic: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._servers = [_Server(self, handler or Handler) for _ in ("hub", "storage")]
        self.endpoint, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        self.publish(folder)

    def publish(self, folder: Path, branch: str = "main") -> str:
        """Makes a commit of the folder, which must not change afterwards."""
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        files = {name: Served(name, path, path.stat().st_size, sha256_of(path)) for name, path in paths.items()}
        commit = hashlib.sha1(repr([(file.name, file.sha256) for file in files.values()]).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.traffic.update(amounts)

    def __enter__(self) -> Self:
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub: LoopbackHub, handler: "type[Handler]") -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.hub = hub


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            return  # Clients may hang up in mid-body.

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        hub, url = self.server.hub, urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path.startswith("/storage/"):
            return self.storage(*unquote(url.path).split("/", 3)[2:], query=query)
        route = _ROUTE.fullmatch(url.path)
        if not route or route["repo"] != hub.repo:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision = unquote(route["revision"] or "main")
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route["verb"] == "resolve":
            return self.resolve(commit, unquote(route["path"]))
        hub.count(api=1)
        if route["verb"] == "tree":
            return self.tree(commit, int(query.get("cursor", 0)))
        self.answer(200, body=json.dumps({"id": hub.repo, "sha": commit}).encode())

    def tree(self, commit: str, cursor: int) -> None:
        hub = self.server.hub
        files, end = list(hub.commits[commit].values()), cursor + hub.page_size
        following = f'<{hub.endpoint}/api/datasets/{hub.repo}/tree/{commit}?recursive=true&cursor={end}>; rel="next"'
        page = json.dumps([file.entry() for file in files[cursor:end]]).encode()
        self.answer(200, {"Link": following} if end < len(files) else {}, page)

    def resolve(self, commit: str, name: str) -> None:
        hub = self.server.hub
        if (file := hub.commits[commit].get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub.count(resolves=1, shard_resolves=name.endswith(".tar"))
        about = {
            "X-Repo-Commit": commit,
            "X-Linked-ETag": f'"{file.etag}"',
            "X-Linked-Size": str(file.size),
        }
        if not file.is_large:
            return self.send_file(file, about)
        # As on the hub, a link that was resolved with a range serves that range alone.
        signature = f"signature={hub.link_generation}%7Eok&only={quote(self.headers.get('Range', ''))}"
        self.answer(302, about | {"Location": f"{hub.storage}/storage/{commit}/{quote(name)}?{signature}"})

    def storage(self, *place: str, query: dict[str, str]) -> None:
        hub = self.server.hub
        is_signed = query.get("signature") == f"{hub.link_generation}~ok"
        fits = query.get("only") in (None, self.headers.get("Range"))
        if not is_signed or not fits or "Authorization" in self.headers:
            return self.answer(403)
        self.send_file(hub.commits[place[0]][place[1]], {})

    def send_file(self, file: Served, headers: dict[str, str]) -> None:
        start, end, status = 0, file.size, 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end, status = int(wanted[1]), min(end, int(wanted[2] or end) + 1), 206
            if start >= end:
                return self.answer(416)
            headers = headers | {"Content-Range": f"bytes {start}-{end - 1}/{file.size}"}
        self.send_range(file, start, end, status, headers | {"ETag": f'"{file.etag}"'})

    def send_range(self, file: Served, start: int, end: int, status: int, headers: dict[str, str]) -> None:
        self.answer(status, headers, length=end - start)
        if self.command == "GET":
            self.server.hub.count(shard_requests=file.name.endswith(".tar"))
            with file.path.open("rb") as content:
                content.seek(start)
                for position in range(start, end, 64 << 10):
                    self.send_chunk(file, content.read(min(64 << 10, end - position)))

    def send_chunk(self, file: Served, chunk: bytes) -> None:
        self.server.hub.count(shard_bytes=len(chunk) * file.name.endswith(".tar"))
        self.wfile.write(chunk)

    def answer(
        self, status: int, headers: dict[str, str] | None = None, body: bytes = b"", length: int | None = None
    ) -> None:
        self.send_response(status)
        for name, value in {
            **(headers or {}),
            "Content-Length": str(len(body) if length is None else length),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
