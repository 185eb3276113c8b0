"""A manifest is a table of packages: which there are, and where each lies in its shard."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.core.errors import suggest
from molmo_assets.io.parquet import read_table
from molmo_assets.sources.packages import NotOffered, Package

MANIFEST_SCHEMA = pa.schema(
    [("path", pa.string())] + [(name, pa.int64()) for name in ("shard_id", "offset", "size", "inflated_size", "part")]
)


def read_manifest(path: Path) -> pa.Table:
    """A stored one, without the columns that only its source needs."""
    return read_table(path, MANIFEST_SCHEMA.names)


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
