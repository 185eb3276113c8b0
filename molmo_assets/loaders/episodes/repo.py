"""A repo of packages on the hub, read through a cache."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.loaders.episodes.cache import PackageCache
from molmo_assets.loaders.episodes.options import RootOptions
from molmo_assets.loaders.episodes.root import Listed, Root, Unlistable, listed_in, spread_over
from molmo_assets.sources.molmobot.layout import shard_path
from molmo_assets.sources.molmobot.manifest import Release, shard_is_absent
from molmo_assets.sources.molmobot.packages import BadPackage
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.sources.molmobot.unpacking import unpack, unpacked_batch_files
from molmo_assets.sources.packages import Package

_USUAL_BYTES_PER_STEP, _USUAL_STEPS_PER_EPISODE = 30_000, 175
_PACKAGES_MEASURED = 8


class RepoRoot(Root):
    """A unit is a package. No manifest says how many steps one has, so its ticks are an estimate from its size."""

    remedy = "Report it to the repo's owners"

    def __init__(self, repo: str, options: RootOptions, cache: PackageCache) -> None:
        hub = Hub(repo)
        release = Release(hub, hub.commit(options.revision))
        pairs = release.choose(options.config, [options.split])
        if options.config is None and len(pairs) > 1:
            configs = ", ".join(config for config, _ in pairs)
            raise UsageError(f"{repo} has several configs, whose robots may differ. Give `config` from: {configs}.")
        manifests = [(config, release.manifest(config, split)) for config, split in pairs]
        rows = pa.concat_tables(
            each.append_column("config", pa.array([config] * len(each), pa.string())) for config, each in manifests
        )
        self._rows = rows.filter(pa.array(rows["size"].to_numpy() > 0))
        self._where, self._split, self._cache = options.where, options.split, cache
        self._endpoint, self._commit, self._files = hub.endpoint, release.commit, release.files
        self.name, self.source = repo, MolmoBot.at(Path())
        self.identity = fingerprint(
            [[file.content for file in release.manifests[pair]] for pair in pairs], options.where
        )
        self._estimate(_USUAL_BYTES_PER_STEP)
        self.cached_units = cache.limit * len(self.sizes) // max(1, int(self._rows["inflated_size"].to_numpy().sum()))

    @property
    def ticks_per_episode(self) -> float:
        return min(super().ticks_per_episode, _USUAL_STEPS_PER_EPISODE)

    def measure(self) -> None:
        """Corrects the estimates by a few packages, which are the same on every rank."""
        units = spread_over(len(self.sizes), _PACKAGES_MEASURED)
        steps = sum(each.ticks for unit in units for each in self.episodes(unit))
        self._estimate(sum(self._package(unit).size for unit in units) / max(1, steps))

    def episodes(self, unit: int) -> Sequence[Listed | Unlistable]:
        try:
            with self._unpacked(unit) as folder:
                return list(listed_in(self.source, unpacked_batch_files(folder, self._package(unit)), self._where))
        except BadPackage as error:
            return [Unlistable(str(error))]

    @contextmanager
    def holding(self, unit: int) -> Iterator[None]:
        with self._unpacked(unit):
            yield

    def _estimate(self, bytes_per_step: float) -> None:
        self.sizes = np.maximum(1, np.rint(self._rows["size"].to_numpy() / bytes_per_step)).astype(np.int64)

    def _package(self, unit: int) -> Package:
        return Package(split=self._split, **self._rows.slice(unit, 1).to_pylist()[0])

    def _unpacked(self, unit: int) -> AbstractContextManager[Path]:
        package = self._package(unit)
        if (file := self._files.get(path := shard_path(package.config, package.split, package.shard_id))) is None:
            raise shard_is_absent(path)
        remote = _remote(os.getpid(), self.name, self._endpoint, self._commit, file)
        key = fingerprint(file.content, package.offset, package.size)
        return self._cache.holding(key, max(package.size, package.inflated_size), partial(unpack, remote, package))


@cache
def _remote(process: int, repo: str, endpoint: str, commit: str, file: HubFile) -> RemoteFile:
    """Each shard's link is resolved once. A forked worker must not share its parent's connections."""
    return RemoteFile(_hub(process, repo, endpoint), commit, file)


@cache
def _hub(process: int, repo: str, endpoint: str) -> Hub:
    return Hub(repo, endpoint)
