"""The release's manifests and shards, as its repo lists them."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.io.hub.client import Hub, HubFile, OutOfReach
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.manifests import MANIFEST_SCHEMA as MANIFEST_SCHEMA
from molmo_assets.sources.manifests import by_shard as by_shard
from molmo_assets.sources.manifests import choose_splits as choose_splits
from molmo_assets.sources.manifests import in_parts as in_parts
from molmo_assets.sources.manifests import packages_of as packages_of
from molmo_assets.sources.manifests import require_parts as require_parts
from molmo_assets.sources.molmobot.layout import shard_path

_MANIFEST_PATH = re.compile(r"(?P<config>\w[^/]*)/(?P<split>\w+)_pkgs-\d+-of-\d+\.parquet")


class Release:
    """A repo at one commit, as its own file list describes it. No config name is built in."""

    def __init__(self, hub: Hub, commit: str) -> None:
        self.hub = hub
        self.commit = commit
        self.files = {file.path: file for file in hub.files(commit)}
        self.manifests: dict[tuple[str, str], list[HubFile]] = {}
        for path in sorted(self.files):
            if match := _MANIFEST_PATH.fullmatch(path):
                self.manifests.setdefault((match["config"], match["split"]), []).append(self.files[path])
        if not self.manifests:
            is_lerobot = any(path.endswith("meta/info.json") for path in self.files)
            remedy = "For LeRobot's layout, set `source.format: lerobot`" if is_lerobot else None
            raise UsageError(
                f"{hub.repo} has no <config>/<split>_pkgs-*.parquet files, so it is not laid out as "
                "MolmoBot-data is. " + (remedy or "Check the repo's name and revision") + "."
            )

    def choose(self, configs: Sequence[str] | None, splits: Sequence[str] | None) -> list[tuple[str, str]]:
        return choose_splits(self.manifests, configs, splits, self.hub.repo)

    def manifest(self, config: str, split: str) -> pa.Table:
        return pa.concat_tables(self._read(file) for file in self.manifests[config, split])

    def shard(self, config: str, split: str, shard_id: int) -> RemoteFile:
        path = shard_path(config, split, shard_id)
        if path not in self.files:
            raise shard_is_absent(self.hub, self.commit, path)
        return RemoteFile(self.hub, self.commit, self.files[path])

    def _read(self, file: HubFile) -> pa.Table:
        content = RemoteFile(self.hub, self.commit, file).read_all()
        try:
            rows = pq.ParquetFile(pa.BufferReader(content)).read()
            if "inflated_size" not in rows.column_names:
                rows = rows.append_column("inflated_size", rows["size"])
            rows = rows.select(MANIFEST_SCHEMA.names).cast(MANIFEST_SCHEMA)
            rows = rows.set_column(4, "inflated_size", pc.coalesce(rows["inflated_size"], rows["size"]))
            if any(column.null_count for column in rows.columns):
                raise ValueError("some rows have empty fields")
            if any((pc.min(column).as_py() or 0) < 0 for column in rows.columns[1:]):
                raise ValueError("some rows have negative numbers")
        except (pa.ArrowException, KeyError, ValueError, OSError) as error:
            raise MolmoAssetsError(
                f"{self.hub.repo}/{file.path} is not a manifest with the columns "
                f"{', '.join(MANIFEST_SCHEMA.names)} ({error}). Pin an earlier revision."
            ) from None
        return rows


def shard_is_absent(hub: Hub, commit: str, path: str) -> MolmoAssetsError:
    if hub.why_offline:  # Then the list of files may have been only of those on disk.
        return OutOfReach(hub.explain_absence(commit, [path]))
    return MolmoAssetsError(f"{path} is in a manifest, but not in the repo. Try again when its upload is done.")
