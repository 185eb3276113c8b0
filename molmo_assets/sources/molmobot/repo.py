"""MolmoBot-data on the hub: tar shards of compressed houses, each with its h5 files in front."""

from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa

from molmo_assets.compute.executor import Executor
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.progress import Progress
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.distributed_download import download_on
from molmo_assets.sources.molmobot.download import MAX_SPAN_BYTES, ShardDownload, download, merge_ranges
from molmo_assets.sources.molmobot.layout import BatchFile, batch_file, is_batch_file, shard_path
from molmo_assets.sources.molmobot.manifest import Release, shard_is_absent
from molmo_assets.sources.molmobot.prefixes import LEAST_H5_SHARE, bytes_to_scout, read_prefix
from molmo_assets.sources.molmobot.unpacking import unpack
from molmo_assets.sources.packages import Package, natural_order
from molmo_assets.sources.repos import Cost, Prefix, Repo, RepoListing, ShardAddress


class _Listing(RepoListing):
    def __init__(self, release: Release) -> None:
        self._release, self.files, self.splits = release, release.files, release.manifests

    def manifest_name(self, config: str, split: str) -> str:
        return fingerprint([file.content for file in self._release.manifests[config, split]])

    def manifest(self, config: str, split: str) -> pa.Table:
        return self._release.manifest(config, split)

    def shard_file(self, packages: Sequence[Package]) -> HubFile:
        return self.files.get(_shard_of(packages[0]), HubFile("", 0, ""))


class MolmoBotRepo(Repo[RemoteFile]):
    least_recording_share = LEAST_H5_SHARE
    has_exact_sizes = True

    def listing(self, hub: Hub, commit: str) -> RepoListing:
        return _Listing(Release(hub, commit))

    def open(self, shard: ShardAddress) -> RemoteFile:
        path = shard_path(shard.config, shard.split, shard.id)
        if not shard.content:
            raise shard_is_absent(shard.hub, shard.commit, path)
        return RemoteFile(shard.hub, shard.commit, HubFile(path, shard.size, shard.content))

    def absent_files(
        self, shard: ShardAddress, packages: Sequence[Package], cameras: Collection[str] | None
    ) -> list[str]:
        return [] if shard.content and self.open(shard).local_copy() else [_shard_of(packages[0])]

    def read_prefix(
        self, remote: RemoteFile, package: Package, folder: Path, *, to_the_end: bool, keep_bytes: int
    ) -> Prefix:
        return read_prefix(remote, package, folder, to_the_end=to_the_end, keep_bytes=keep_bytes)

    def download(self, shards: Sequence[ShardDownload], progress: Progress, cluster: Executor | None) -> None:
        if cluster is None:
            return download(shards, progress)
        for shard in shards:
            download_on(cluster, shard, progress)

    def unpack(self, remote: RemoteFile, package: Package, folder: Path) -> None:
        unpack(remote, package, folder)

    def unpacked(self, folder: Path, package: Package) -> list[BatchFile]:
        members = (path.relative_to(folder).as_posix() for path in folder.rglob("*.h5") if is_batch_file(path.name))
        return [self.recording(folder, package, member) for member in sorted(members, key=natural_order)]

    def cost(self, manifest: Path, to_fetch: Sequence[Package], to_scout: Sequence[Package]) -> Cost:
        least, most = map(sum, zip((0, 0), *map(bytes_to_scout, to_scout), strict=True))
        return Cost(bool(to_fetch) + bool(to_scout), len(merge_ranges(to_fetch, MAX_SPAN_BYTES)), least, most)

    def recording(self, folder: Path, package: Package, member: str) -> BatchFile:
        return batch_file(super().recording(folder, package, member))

    def label(self, package: Package) -> str:
        return f"{package.name} in {_shard_of(package)}"


def _shard_of(package: Package) -> str:
    return shard_path(package.config, package.split, package.shard_id)
