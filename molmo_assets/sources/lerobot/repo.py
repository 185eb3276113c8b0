"""LeRobot data sets on the hub."""

import shutil
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import FatalError, MolmoAssetsError, explaining_os_errors
from molmo_assets.core.keys import Recording
from molmo_assets.core.progress import Progress
from molmo_assets.core.stopping import Stop, Stopped, stop_waiting_on
from molmo_assets.io.checksums import crc_of
from molmo_assets.io.hub.client import Hub
from molmo_assets.sources.lerobot.download_log import ROWS_FILE, video_file
from molmo_assets.sources.lerobot.episodes import Roles
from molmo_assets.sources.lerobot.listing import Listing, listed_shard
from molmo_assets.sources.lerobot.remote import RemoteShard
from molmo_assets.sources.packages import Package
from molmo_assets.sources.repos import CONNECTIONS, Cost, Download, Prefix, Repo, RepoListing, ShardAddress

_UNKNOWN_CRC = -1


class LeRobotRepo(Repo[RemoteShard]):
    def __init__(self, roles: Roles) -> None:
        self._roles = roles

    def listing(self, hub: Hub, commit: str) -> RepoListing:
        return Listing(hub, commit, self._roles)

    def open(self, shard: ShardAddress) -> RemoteShard:
        return RemoteShard(shard)

    def absent_files(
        self, shard: ShardAddress, packages: Sequence[Package], cameras: Collection[str] | None
    ) -> list[str]:
        return self.open(shard).absent_files(packages, cameras)

    def read_prefix(
        self, remote: RemoteShard, package: Package, folder: Path, *, to_the_end: bool, keep_bytes: int
    ) -> Prefix:
        remote.write_rows(package, folder / Prefix.RECORDINGS / package.path)
        return Prefix([f"{package.path}/{ROWS_FILE}"], is_whole=True)

    def download(self, shards: Sequence[Download[RemoteShard]], progress: Progress, cluster: Executor | None) -> None:
        """On this machine, also beside a cluster: each file's link takes the token."""
        stop = Stop()

        def on_chunk(chunk: bytes) -> None:
            if stop.is_set():
                raise Stopped
            progress.advance(len(chunk))

        def fetch(task: tuple[Download[RemoteShard], Package]) -> None:
            shard, package = task
            try:
                if not shard.errors:  # The shard's other episodes would spend as long to fail in the same way.
                    with explaining_os_errors(shard.download_log.root / package.folder):
                        _fetch(shard, package, on_chunk)
            except FatalError:
                raise
            except MolmoAssetsError as error:
                if str(error) not in shard.errors:
                    shard.errors.append(str(error))

        pool = ThreadPoolExecutor(CONNECTIONS, "download", stop_waiting_on, (stop,))
        try:
            list(pool.map(fetch, ((shard, package) for shard in shards for package in shard.packages)))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for shard in shards:
                shard.remote.forget_videos()

    def unpack(self, remote: RemoteShard, package: Package, folder: Path) -> None:
        episode = remote.episodes[package.path]
        remote.write_rows(package, folder / package.path)
        for name in (name for name, video in episode.placement.videos.items() if video.path in episode.files):
            remote.write_video(package, name, folder / package.path / video_file(name), lambda _: None)

    def unpacked(self, folder: Path, package: Package) -> list[Recording]:
        return [self.recording(folder, package, f"{package.path}/{ROWS_FILE}")]

    def cost(self, manifest: Path, to_fetch: Sequence[Package], to_scout: Sequence[Package]) -> Cost:
        if not (packages := [*to_fetch, *to_scout]):
            return Cost(0, 0, 0, 0)
        _, listed = listed_shard(manifest, packages[0].shard_id)
        fetched, scouted = ([listed[package.path] for package in some] for some in (to_fetch, to_scout))
        row_files = {file for each in scouted if (file := each.files.get(each.placement.rows))}
        files = row_files.union(*(each.files.values() for each in fetched))
        ranges, least = sum(len(each.files) for each in fetched), sum(each.row_bytes for each in scouted)
        return Cost(len(files), ranges, least, sum(file.size for file in row_files))


def _fetch(shard: Download[RemoteShard], package: Package, on_chunk: Callable[[bytes], None]) -> None:
    log, episode = shard.download_log, shard.remote.episodes[package.path]
    home = log.root / package.folder / package.path
    staging = home.with_name(f".unpacking-{log.receipt(package).stem}")
    cameras = [name for name, video in episode.placement.videos.items() if video.path in episode.files]
    paths = {f"{package.path}/{video_file(name)}": name for name in cameras}
    # A camera that is left out is listed all the same, so that a later recipe finds it missing.
    contents = log.contents(package) or {path: package.size // len(paths) for path in paths}
    crcs = log.crcs(package) or dict.fromkeys(paths, _UNKNOWN_CRC)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        shard.remote.write_rows(package, staging)
        for path, name in paths.items():
            # One that another recipe fetched is replaced too, if it is damaged or of an earlier upload.
            is_wanted = log.is_wanted(path, shard.cameras) or (home / video_file(name)).exists()
            if is_wanted and log.lacks(package, path, contents[path], crcs[path]):
                shard.remote.write_video(package, name, staging / video_file(name), on_chunk)
        arrived = sorted(staging.iterdir(), key=lambda file: file.name == ROWS_FILE)
        for file in arrived:
            path = f"{package.path}/{file.name}"
            contents[path], crcs[path] = file.stat().st_size, crc_of(file)
            if shard.room:
                shard.room.take(package, path, contents[path], f"{package.folder}/{package.path}")
        log.retire(lambda name: name == package.name)
        home.mkdir(exist_ok=True)
        for file in arrived:
            file.replace(home / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    log.record(package, contents, crcs)
    shard.fetched.append(package)
