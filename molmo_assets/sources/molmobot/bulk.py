"""`list` and `download`: the hub's packages into any folder, with no home and no Dagster."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.compute as pc
from filelock import Timeout

from molmo_assets.core.errors import UsageError, explaining_os_errors, suggest
from molmo_assets.core.progress import Progress
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.locks import FileLock
from molmo_assets.sources.molmobot.download import ShardDownload, download
from molmo_assets.sources.molmobot.download_log import DownloadLog
from molmo_assets.sources.molmobot.layout import camera_of_video, shard_path
from molmo_assets.sources.molmobot.manifest import (
    Release,
    by_shard,
    in_parts,
    packages_of,
    require_parts,
    shard_is_absent,
)
from molmo_assets.sources.packages import Package, shard_key

RECEIPTS_FOLDER = ".molmo-assets"


@dataclass(frozen=True)
class DownloadScope:
    configs: Sequence[str] | None = None
    splits: Sequence[str] | None = None
    part: int | None = None
    max_part_shards: int | None = None


def wanted_packages(release: Release, scope: DownloadScope) -> dict[tuple[str, str], list[Package]]:
    """By config and split."""
    parts, offered, chosen = None if scope.part is None else [scope.part], set(), {}
    for pair in release.choose(scope.configs, scope.splits):
        rows = release.manifest(*pair)
        offered.update(pc.unique(rows["part"]).to_pylist())
        packages = packages_of(in_parts(rows, parts), *pair)
        if scope.max_part_shards:
            shards: dict[int, set[int]] = defaultdict(set)
            for package in packages:
                if len(shards[package.part]) < scope.max_part_shards:
                    shards[package.part].add(package.shard_id)
            packages = [package for package in packages if package.shard_id in shards[package.part]]
        if packages:
            chosen[pair] = packages
    require_parts(parts, offered)
    return chosen


def summarize(chosen: dict[tuple[str, str], list[Package]]) -> list[dict[str, Any]]:
    return [
        {
            "config": config,
            "split": split,
            "packages": len(packages),
            "parts": len({package.part for package in packages}),
            "shards": len({package.shard_id for package in packages}),
            "bytes": sum(package.size for package in packages),
            "inflated_bytes": sum(package.inflated_size for package in packages),
            "largest_package_bytes": max(package.size for package in packages),
        }
        for (config, split), packages in chosen.items()
    ]


class BulkDownload:
    """Making one only plans: nothing is written before `run`."""

    def __init__(
        self,
        release: Release,
        chosen: dict[tuple[str, str], list[Package]],
        folder: Path,
        cameras: Collection[str] | None,
    ) -> None:
        self.release, self.folder, self.cameras = release, folder, cameras
        self.receipts = folder / RECEIPTS_FOLDER
        self.shards: list[ShardDownload] = []
        self.absent: list[str] = []
        self.missing: list[Package] = []
        self._chosen = chosen
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file. Give a folder to download into.")
        origin = (read_document(self.receipts / "source.json") or {}).get("repo", release.hub.repo)
        if origin.lower() != release.hub.repo.lower():
            raise UsageError(f"{folder} holds a download of {origin}, and two repos must not mix. Give another folder.")
        for place, packages in self._by_shard():
            if shard_path(*place) not in release.files:
                self.absent.append(str(shard_is_absent(release.hub, release.commit, shard_path(*place))))
                self.missing += packages
            elif missing := self._download_log(place).missing(packages, cameras):
                self.shards.append(ShardDownload(release.shard(*place), self._download_log(place), missing, cameras))
                self.missing += missing

    def run(self, progress: Progress) -> list[str]:
        """Returns a sentence for each thing that is still missing."""
        with explaining_os_errors(self.folder):
            write_document(self.receipts / "source.json", {"repo": self.release.hub.repo})
            try:
                with FileLock(self.receipts / "lock", blocking=False):
                    progress.begin("download", sum(package.size for package in self.missing), "bytes")
                    self._download(progress)
                    self._retire_departed()
            except Timeout:
                raise UsageError(f"Another download into {self.folder} is running. Wait for it to end.") from None
        return self.absent + [error for shard in self.shards for error in sorted(shard.errors)]

    def _download(self, progress: Progress) -> None:
        """Only packages tell which cameras there are, so a misspelt one shows after a shard of each config."""
        firsts = {shard.packages[0].config: shard for shard in reversed(self.shards)} if self.cameras else {}
        download(firsts.values(), progress)
        if firsts and not any(shard.errors for shard in firsts.values()):
            self.require_cameras_to_exist()
        download((shard for shard in self.shards if firsts.get(shard.packages[0].config) is not shard), progress)

    def require_cameras_to_exist(self) -> None:
        seen: set[str] = set()
        for place, packages in self._by_shard():
            for package in packages:
                if seen.issuperset(self.cameras or ()):
                    return
                names = (PurePosixPath(path).name for path in self._download_log(place).contents(package) or ())
                seen.update(filter(None, map(camera_of_video, names)))
        for name in sorted(set(self.cameras or ()) - seen):
            raise UsageError(f"--cameras: no package has a camera '{name}'. {suggest(name, seen)}")

    def _retire_departed(self) -> None:
        listed = cache(lambda config, split: packages_of(self.release.manifest(config, split), config, split))
        for shard in (shard for shard in self.shards if not shard.errors and shard.download_log.earlier_uploads()):
            first = shard.packages[0]
            shard.download_log.retire_departed(listed(first.config, first.split), first.shard_id)

    def _by_shard(self) -> Iterator[tuple[tuple[str, str, int], list[Package]]]:
        for (config, split), packages in self._chosen.items():
            for shard_id, held in by_shard(packages).items():
                yield (config, split, shard_id), held

    def _download_log(self, place: tuple[str, str, int]) -> DownloadLog:
        content = self.release.files[shard_path(*place)].content
        return DownloadLog(self.folder, self.receipts / "packages" / shard_key(*place), content)
