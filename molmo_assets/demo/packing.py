"""Packs houses into shards and manifests, as the repo on the hub has them."""

import io
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from molmo_assets.sources.molmobot.layout import shard_path
from molmo_assets.sources.molmobot.manifest import MANIFEST_SCHEMA
from molmo_assets.sources.packages import natural_order

Files = Iterable[tuple[str, bytes]]


def tar_bytes(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def house_package(house: Path) -> bytes:
    """The h5 files come first."""
    paths = sorted(house.iterdir(), key=lambda path: (path.suffix != ".h5", path.name))
    return zstandard.compress(tar_bytes((f"{house.name}/{path.name}", path.read_bytes()) for path in paths))


def write_split(repo: Path, config: str, split: str, shards: Sequence[Sequence[tuple[int, str, bytes]]]) -> None:
    """Each shard is a list of packages: part, path and compressed bytes."""
    rows = []
    for shard_id, packages in enumerate(shards):
        shard = repo / shard_path(config, split, shard_id)
        shard.parent.mkdir(parents=True, exist_ok=True)
        shard.write_bytes(tar_bytes((path, content) for _, path, content in packages))
        with tarfile.open(shard) as tar:
            for (part, path, content), entry in zip(packages, tar, strict=True):
                try:
                    inflated = max(zstandard.frame_content_size(content), len(content))
                except zstandard.ZstdError:
                    inflated = len(content)
                values = (path, shard_id, entry.offset_data, entry.size, inflated, part)
                rows.append(dict(zip(MANIFEST_SCHEMA.names, values, strict=True)))
    pq.write_table(pa.Table.from_pylist(rows, MANIFEST_SCHEMA), repo / config / f"{split}_pkgs-00000-of-00001.parquet")


def pack_repo(houses: Path, repo: Path, packages_per_shard: int = 2) -> None:
    """`houses` is a folder in the official layout."""
    splits: dict[tuple[str, str], list[tuple[int, str, bytes]]] = defaultdict(list)
    for house in sorted(houses.glob("*/part*/*/*/"), key=lambda path: natural_order(str(path))):
        config, part, split, name = house.relative_to(houses).parts
        splits[config, split].append((int(part.removeprefix("part")), f"{name}.tar.zst", house_package(house)))
    for (config, split), packages in splits.items():
        starts = range(0, len(packages), packages_per_shard)
        write_split(repo, config, split, [packages[start : start + packages_per_shard] for start in starts])
    (repo / "README.md").write_text("A synthetic sample in the layout of MolmoBot-data. It holds none of that data.\n")
