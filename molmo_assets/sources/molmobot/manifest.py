"""Which packages there are, and where each lies in its shard."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.core.errors import MolmoAssetsError, UsageError, suggest
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.layout import shard_path
from molmo_assets.sources.packages import NotOffered, Package

MANIFEST_SCHEMA = pa.schema(
    [("path", pa.string())] + [(name, pa.int64()) for name in ("shard_id", "offset", "size", "inflated_size", "part")]
)
_MANIFEST_PATH = re.compile(r"(?P<config>\w[^/]*)/(?P<split>\w+)_pkgs-\d+-of-\d+\.parquet")


def packages_of(rows: pa.Table, config: str, split: str) -> list[Package]:
    """In the order of their bytes."""
    ordered = rows.sort_by([("shard_id", "ascending"), ("offset", "ascending")])
    columns = (ordered[name].to_pylist() for name in MANIFEST_SCHEMA.names)
    return [Package(config, split, *values) for values in zip(*columns, strict=True)]


def by_shard(packages: Iterable[Package]) -> dict[int, list[Package]]:
    shards = defaultdict(list)
    for package in packages:
        shards[package.shard_id].append(package)
    return dict(shards)


def in_parts(rows: pa.Table, parts: Collection[int] | None) -> pa.Table:
    return rows if parts is None else rows.filter(pc.is_in(rows["part"], pa.array(list(parts), pa.int64())))


def choose_splits(
    offered: Collection[tuple[str, str]],
    configs: Sequence[str] | None,
    splits: Sequence[str] | None,
    origin: str,
) -> list[tuple[str, str]]:
    """The (config, split) pairs asked for. A config may lack a split, as long as another has it."""
    known_configs = {config for config, _ in offered}
    for config in configs or ():
        if config not in known_configs:
            raise NotOffered("configs", f"{origin} has no config '{config}'. {suggest(config, known_configs)}")
    pairs = sorted(pair for pair in offered if configs is None or pair[0] in configs)
    known_splits = {split for _, split in pairs}
    for split in splits or ():
        if split not in known_splits:
            holder = ", ".join(configs) if configs else origin
            raise NotOffered("splits", f"{holder} has no split '{split}'. {suggest(split, known_splits)}")
    return [pair for pair in pairs if splits is None or pair[1] in splits]


def require_parts(parts: Collection[int] | None, offered: Collection[int], holder: str = "what was chosen") -> None:
    for part in parts or ():
        if part not in offered:
            choices = ", ".join(map(str, sorted(offered)))
            raise NotOffered("parts", f"there is no part {part} in {holder}. Choose from: {choices}.")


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
            raise UsageError(
                f"{hub.repo} has no <config>/<split>_pkgs-*.parquet files, so it is not laid out as "
                "MolmoBot-data is. Check the repo's name and revision."
            )

    def choose(self, configs: Sequence[str] | None, splits: Sequence[str] | None) -> list[tuple[str, str]]:
        return choose_splits(self.manifests, configs, splits, self.hub.repo)

    def manifest(self, config: str, split: str) -> pa.Table:
        return pa.concat_tables(self._read(file) for file in self.manifests[config, split])

    def shard(self, config: str, split: str, shard_id: int) -> RemoteFile:
        path = shard_path(config, split, shard_id)
        if path not in self.files:
            raise shard_is_absent(path)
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


def shard_is_absent(path: str) -> MolmoAssetsError:
    return MolmoAssetsError(f"{path} is in a manifest, but not in the repo. Try again when its upload is done.")
