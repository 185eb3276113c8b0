"""Fetches packages over several connections, and unpacks each whole or not at all."""

import shutil
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from molmo_assets.core.errors import FatalError, MolmoAssetsError, explaining_os_errors
from molmo_assets.core.progress import Progress
from molmo_assets.core.stopping import Stop, Stopped, stop_waiting_on
from molmo_assets.io.checksums import has_broken_trailer, origin_of
from molmo_assets.io.hub.ranges import CHUNK_BYTES, RemoteFile
from molmo_assets.sources.download_log import Contents
from molmo_assets.sources.molmobot.download_log import is_wanted
from molmo_assets.sources.molmobot.layout import INDEX_FILE, STATS_FILE, is_batch_file, is_episode_data
from molmo_assets.sources.molmobot.packages import BadPackage, Member, Slice, members
from molmo_assets.sources.molmobot.prefixes import LEAST_H5_SHARE
from molmo_assets.sources.packages import Package
from molmo_assets.sources.repos import CONNECTIONS as CONNECTIONS
from molmo_assets.sources.repos import Download, require_free_bytes

MAX_GAP_BYTES = 16 << 10
"""Packages this close share a request. Neighbours in a shard are a tar header apart."""
MIN_SPAN_BYTES = 1 << 20
MAX_SPAN_BYTES = 128 << 20


ShardDownload = Download[RemoteFile]


def merge_ranges(packages: Iterable[Package], span_bytes: int) -> list[list[Package]]:
    """Runs of neighbouring packages, each read with one request and, if it can be, within `span_bytes`."""
    spans: list[list[Package]] = []
    for package in sorted(packages, key=lambda package: (package.offset, package.size)):
        is_near = bool(spans) and 0 <= package.offset - spans[-1][-1].end <= MAX_GAP_BYTES
        if is_near and package.end - spans[-1][0].offset <= span_bytes:
            spans[-1].append(package)
        else:
            spans.append([package])
    return spans


def require_free_disk(root: Path, packages: Iterable[Package], cameras: Collection[str] | None) -> None:
    """The manifest does not say how much of a package is one camera's, so then only the h5 files count."""
    needed = int(sum(package.inflated_size for package in packages) * (1 if cameras is None else LEAST_H5_SHARE))
    require_free_bytes(root, needed)


def download(shards: Iterable[ShardDownload], progress: Progress, connections: int = CONNECTIONS) -> None:
    """Fills in each shard's `fetched` and `errors`. Only a FatalError is raised."""
    stop = Stop()
    running: set[Future[None]] = set()

    def wait_until_at_most(count: int) -> None:
        while len(running) > count:
            for finished in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(finished)
                finished.result()

    pool = ThreadPoolExecutor(connections, "download", stop_waiting_on, (stop,))
    try:
        for shard in shards:
            fetcher = _Fetcher(shard, progress, stop)
            # Several spans for each connection, so that all finish at about the same time.
            share = sum(package.size for package in shard.packages) // (2 * connections)
            span_bytes = min(max(share, MIN_SPAN_BYTES), MAX_SPAN_BYTES)
            begun = [[package] for package in shard.packages if package in shard.prefixes]
            for span in begun + merge_ranges(
                (each for each in shard.packages if each not in shard.prefixes), span_bytes
            ):
                wait_until_at_most(connections - 1)
                running.add(pool.submit(fetcher.fetch, span))
        wait_until_at_most(0)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


class _Fetcher:
    def __init__(self, shard: ShardDownload, progress: Progress, stop: threading.Event) -> None:
        self._shard = shard
        self._download_log = shard.download_log
        self._progress = progress
        self._stop = stop
        self._is_unreachable = False
        self._owners = self._download_log.recorded_files()
        self._doubted_crcs: dict[Package, dict[str, int]] = {}

    def fetch(self, span: Sequence[Package], *, is_retry: bool = False) -> None:
        if self._is_unreachable:
            return
        try:
            for package, error in self._read(span, None if is_retry else self._shard.prefixes.get(span[0])):
                if error.is_damage and not is_retry:
                    self._shard.remote.doubt()
                    self.fetch([package], is_retry=True)
                else:
                    self._shard.errors.append(str(error))
        except FatalError:
            raise
        except MolmoAssetsError as error:
            # The shard's other spans would spend as long to fail in the same way.
            self._is_unreachable = True
            if str(error) not in self._shard.errors:
                self._shard.errors.append(str(error))

    def _read(self, span: Sequence[Package], prefix: Path | None) -> list[tuple[Package, BadPackage]]:
        remote, bad = self._shard.remote, []
        with closing(self._chunks(span[0].offset, min(span[-1].end, remote.file.size), prefix)) as chunks:
            stream = Slice(self._watch(chunks), span[0].offset)
            for package in span:
                try:
                    if package.end > remote.file.size:
                        raise BadPackage(package, "lies past the end of the shard")
                    with explaining_os_errors(self._download_log.root / package.folder):
                        self._unpack(package, stream.select(package.offset, package.end))
                except BadPackage as error:
                    bad.append((package, error))
        return bad

    def _chunks(self, start: int, end: int, prefix: Path | None) -> Generator[bytes, None, None]:
        if prefix:
            with suppress(FileNotFoundError), prefix.open("rb") as file:
                while chunk := file.read(min(CHUNK_BYTES, end - start)):
                    start += len(chunk)
                    yield chunk
        yield from self._shard.remote.chunks(start, end)

    def _watch(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self._stop.is_set():
                raise Stopped
            self._progress.advance(len(chunk))
            yield chunk

    def _unpack(self, package: Package, compressed: Slice) -> None:
        destination = self._download_log.root / package.folder
        staging = destination / f".unpacking-{self._download_log.receipt(package).stem}"
        # Files of a recorded package stay, since its h5 files may hold masks by now.
        known = self._download_log.crcs(package)
        contents: Contents = {}
        crcs: dict[str, int] = {}
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for member in members(package, compressed):
                path = str(member.path)
                if path in (INDEX_FILE, STATS_FILE):
                    continue  # These describe the whole folder, and are made for it after validation.
                self._claim(package, member.path)
                contents[path] = member.size
                is_needed = path not in known or self._download_log.lacks(package, path, member.size, known[path])
                # A camera that was not asked for is still replaced, if an older copy of it is there.
                if is_needed and (is_wanted(path, self._shard.cameras) or (destination / path).exists()):
                    if room := self._shard.room:
                        room.take(package, path, member.size, self._shard.remote.file.path)
                    crcs[path] = _pass_on(member, staging / path)
                else:
                    crcs[path] = _pass_on(member, None)
            self._require_agreement(package, known, crcs)
            self._download_log.retire(lambda name: name == package.name)
            if staging.exists():
                _spare_prepared_files(staging, destination, is_ours=self._download_log.is_strict)
                _move_in(staging, destination)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._download_log.record(package, contents, crcs)
        self._shard.fetched.append(package)

    def _require_agreement(self, package: Package, known: dict[str, int], crcs: dict[str, int]) -> None:
        """Verdicts were made of the recorded bytes, so others are believed only once they have come twice."""
        differs = any(known.get(path, crc) != crc for path, crc in crcs.items())
        if differs and crcs != self._doubted_crcs.get(package):
            self._doubted_crcs[package] = crcs
            raise BadPackage(package, "arrives with other bytes each time", is_damage=True)

    def _claim(self, package: Package, path: PurePosixPath) -> None:
        if is_episode_data(path.name):
            owner = self._owners.setdefault(package.folder / path, package.name)
            if owner != package.name:
                raise BadPackage(package, f"holds {path}, and so does {owner}")


def _pass_on(member: Member, target: Path | None) -> int:
    """Writes the member, if it has a target. Returns its CRC."""
    if target is None:
        return origin_of(member.chunks())
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        return origin_of(chunk for chunk in member.chunks() if file.write(chunk))


def _spare_prepared_files(staging: Path, destination: Path, *, is_ours: bool) -> None:
    """An h5 file that another tool has downloaded or edited may hold its user's masks and stats."""
    for shipped in list(staging.rglob("*.h5")):
        if (held := destination / shipped.relative_to(staging)).exists():
            from molmo_assets.sources.molmobot.comparing import holds_the_same_episodes, keep_held_file

            if holds_the_same_episodes(held, shipped) and not (is_ours and has_broken_trailer(held)):
                keep_held_file(held, shipped, sealed=is_ours)


def _move_in(staging: Path, destination: Path) -> None:
    """A new house arrives in one rename. One that exists gets its h5 files last, after their videos."""
    for entry in sorted(staging.iterdir(), key=lambda entry: is_batch_file(entry.name)):
        target = destination / entry.name
        try:
            entry.replace(target)
        except OSError:
            if not (entry.is_dir() and target.is_dir()):
                raise
            _move_in(entry, target)
