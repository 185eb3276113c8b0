"""A repo on the hub, read a package at a time through a cache."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from molmo_assets.core.digests import fingerprint
from molmo_assets.io.hub.client import Hub, HubFile, OutOfReach, usual_endpoint, why_kept_offline
from molmo_assets.loaders.episodes.cache import PackageCache
from molmo_assets.loaders.episodes.options import RootOptions
from molmo_assets.loaders.episodes.root import Listed, Root, Unlistable, listed_in, spread_over
from molmo_assets.loaders.episodes.snapshot import manifest_file, source_of, take_snapshot
from molmo_assets.sources.manifests import MANIFEST_SCHEMA, read_manifest
from molmo_assets.sources.packages import Package, PackageFault
from molmo_assets.sources.repos import ShardAddress

_log = logging.getLogger("molmo_assets")
_RELEASED_BYTES_PER_STEP, _RELEASED_STEPS_PER_EPISODE = 30_000, 175
_PACKAGES_MEASURED = 8
_SHARED_FILE_BYTES = 512 << 20


class RepoRoot(Root):
    """A unit is a package. No manifest says how many steps one has, so its ticks are an estimate from its size."""

    remedy = "Report it to the repo's owners"

    def __init__(self, repo: str, options: RootOptions, cache: PackageCache, *, needs_length: bool) -> None:
        self.name, self._where, self._split, self._cache = repo, options.where, options.split, cache
        local_dir = Path(options.local_dir).absolute() if options.local_dir else None
        self._access = repo, usual_endpoint(), why_kept_offline(), local_dir, cache.cache_dir
        snapshot = take_snapshot(hub := _connect(*self._access), options, cache.cache_dir)
        self.source, self._commit = source_of(repo, snapshot.format), snapshot.commit
        self._manifests = {config: manifest_file(cache.cache_dir, name) for config, name in snapshot.manifests.items()}
        self._shards = {(config, id): HubFile("", size, content) for config, id, size, content in snapshot.shards}
        rows = pa.concat_tables(map(self._read_manifest, self._manifests))
        self._rows = rows.filter(pa.array(rows["size"].to_numpy() > 0))
        if remark := hub.offline_remark(self._commit):
            self._require_on_disk(hub)
            _log.warning(remark)
        self.identity = fingerprint([path.name for path in self._manifests.values()], options.where)
        self.cached_units = cache.limit * len(self._rows) // max(1, int(self._rows["inflated_size"].to_numpy().sum()))
        is_measured = needs_length or self.source.name != "molmobot"
        bytes_per_step = self._measured_bytes_per_step() if is_measured else _RELEASED_BYTES_PER_STEP
        self.sizes = np.rint(self._rows["size"].to_numpy() / bytes_per_step).astype(np.int64).clip(1)

    @property
    def ticks_per_episode(self) -> float:
        return min(super().ticks_per_episode, _RELEASED_STEPS_PER_EPISODE)

    def episodes(self, unit: int) -> Sequence[Listed | Unlistable]:
        try:
            with self._unpacked(package := self._package(unit)) as folder:
                return list(listed_in(self.source, self.source.repo.unpacked(folder, package), self._where))
        except PackageFault as error:
            return [Unlistable(str(error))]

    @contextmanager
    def holding(self, unit: int) -> Iterator[None]:
        with self._unpacked(self._package(unit)):
            yield

    def _require_on_disk(self, hub: Hub) -> None:
        """Now, and not hours into training."""
        cached, others = self._cache.whole_keys(), defaultdict[tuple[str, int], list[Package]](list)
        for package in (Package(split=self._split, **row) for row in self._rows.to_pylist()):
            if self._key(package) not in cached:
                others[package.config, package.shard_id].append(package)
        found = (self.source.repo.absent_files(self.address(*shard), own, None) for shard, own in others.items())
        if absent := sorted(set().union(*found)):
            raise OutOfReach(hub.explain_absence(self._commit, absent))

    def _read_manifest(self, config: str) -> pa.Table:
        rows = read_manifest(self._manifests[config])
        return rows.select(MANIFEST_SCHEMA.names).append_column("config", pa.array([config] * len(rows), pa.string()))

    def _measured_bytes_per_step(self) -> float:
        """From a few packages, which are the same on every rank."""
        units = spread_over(len(self._rows), _PACKAGES_MEASURED)
        steps = sum(each.ticks for unit in units for each in self.episodes(unit))
        return max(1, sum(self._package(unit).size for unit in units)) / max(1, steps)

    def _package(self, unit: int) -> Package:
        return Package(split=self._split, **self._rows.slice(unit, 1).to_pylist()[0])

    def _unpacked(self, package: Package) -> AbstractContextManager[Path]:
        def unpack(folder: Path) -> None:
            self.source.repo.unpack(_opened(os.getpid(), self, package.config, package.shard_id), package, folder)

        return self._cache.holding(self._key(package), max(package.size, package.inflated_size), unpack)

    def _key(self, package: Package) -> str:
        return fingerprint(self._shards[package.config, package.shard_id].content, package.name, package.offset)

    def address(self, config: str, shard_id: int) -> ShardAddress:
        hub, file = _hub(os.getpid(), *self._access), self._shards[config, shard_id]
        place = config, self._split, shard_id, file.size, file.content, self._manifests[config]
        return ShardAddress(hub, self._commit, *place, self._cache.cache_dir / "shared", _SHARED_FILE_BYTES)


@lru_cache(maxsize=64)
def _opened(process: int, root: RepoRoot, config: str, shard_id: int) -> Any:
    """A forked worker must not share its parent's connections."""
    return root.source.repo.open(root.address(config, shard_id))


@cache
def _hub(process: int, *access: Any) -> Hub:
    return _connect(*access)


def _connect(repo: str, endpoint: str, why_offline: str | None, local_dir: Path | None, cache_dir: Path) -> Hub:
    hub = Hub(repo, endpoint, why_offline=why_offline)
    hub.look_in(local_dir, cache_dir / "checksums")
    return hub
