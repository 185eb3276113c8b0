"""A repo on the hub, read a package at a time through a cache."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError, explaining_os_errors
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.parquet import versioned, write_tables
from molmo_assets.loaders.episodes.cache import PackageCache
from molmo_assets.loaders.episodes.options import RootOptions, checked
from molmo_assets.loaders.episodes.root import Listed, Root, Unlistable, listed_in, spread_over
from molmo_assets.recipe.settings import SourceSettings
from molmo_assets.sources.base import Source, load_source
from molmo_assets.sources.manifests import MANIFEST_SCHEMA, by_shard, choose_splits, packages_of
from molmo_assets.sources.packages import NotOffered, Package, PackageFault
from molmo_assets.sources.repos import RepoListing, ShardAddress

_RELEASED_BYTES_PER_STEP, _RELEASED_STEPS_PER_EPISODE = 30_000, 175
_PACKAGES_MEASURED = 8
_SHARED_FILE_BYTES = 512 << 20


class RepoRoot(Root):
    """A unit is a package. No manifest says how many steps one has, so its ticks are an estimate from its size."""

    remedy = "Report it to the repo's owners"

    def __init__(self, repo: str, options: RootOptions, cache: PackageCache, *, needs_length: bool) -> None:
        hub = Hub(repo)
        self.name, self._endpoint, self._commit = repo, hub.endpoint, hub.commit(options.revision)
        self._where, self._split, self._cache = options.where, options.split, cache
        self.source, listing = _listing(hub, self._commit, options.format)
        pairs = choose_splits(listing.splits, options.config, [options.split], repo)
        if options.config is None and len(pairs) > 1:
            configs = ", ".join(config for config, _ in pairs)
            raise UsageError(f"{repo} has several configs, whose robots may differ. Give `config` from: {configs}.")
        self._manifests: dict[str, Path] = {}
        self._shards: dict[tuple[str, int], HubFile] = {}
        rows = pa.concat_tables(self._read_manifest(listing, config) for config, _ in pairs)
        self._rows = rows.filter(pa.array(rows["size"].to_numpy() > 0))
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

    def _read_manifest(self, listing: RepoListing, config: str) -> pa.Table:
        rows, name = listing.manifest(config, self._split), listing.manifest_name(config, self._split)
        self._manifests[config] = path = self._cache.cache_dir / "manifests" / f"{name}.parquet"
        with explaining_os_errors(path):
            write_tables(path, [rows], versioned(rows.schema))
        for shard_id, packages in by_shard(packages_of(rows, config, self._split)).items():
            self._shards[config, shard_id] = listing.shard_file(packages)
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

        key = fingerprint(self._shards[package.config, package.shard_id].content, package.name, package.offset)
        return self._cache.holding(key, max(package.size, package.inflated_size), unpack)

    def address(self, config: str, shard_id: int) -> ShardAddress:
        hub, file = _hub(os.getpid(), self.name, self._endpoint), self._shards[config, shard_id]
        place = config, self._split, shard_id, file.size, file.content, self._manifests[config]
        return ShardAddress(hub, self._commit, *place, self._cache.cache_dir / "shared", _SHARED_FILE_BYTES)


def _listing(hub: Hub, commit: str, format: str | None) -> tuple[Source, RepoListing]:
    refusals = []
    for name in [format] if format else ["molmobot", "lerobot"]:
        source = load_source(Path(), checked(SourceSettings, {"repo": hub.repo, "format": name}))
        try:
            return source, source.repo.listing(hub, commit)
        except NotOffered:
            raise
        except UsageError as error:
            refusals.append(str(error))
    raise UsageError("\n".join(refusals))


@lru_cache(maxsize=64)
def _opened(process: int, root: RepoRoot, config: str, shard_id: int) -> Any:
    """A forked worker must not share its parent's connections."""
    return root.source.repo.open(root.address(config, shard_id))


@cache
def _hub(process: int, repo: str, endpoint: str) -> Hub:
    return Hub(repo, endpoint)
