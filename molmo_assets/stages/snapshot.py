"""`hub_snapshot`: pins the source to a commit, and finds the shards that the recipe asks for."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from molmo_assets.catalog.tables import read_table, versioned, write_tables
from molmo_assets.errors import UsageError, explaining_os_errors
from molmo_assets.files import fingerprint
from molmo_assets.home import Home
from molmo_assets.recipe.settings import Recipe
from molmo_assets.source.hub import Hub, HubFile
from molmo_assets.source.layout import Package, find_batch_files, shard_path
from molmo_assets.source.manifest import (
    MANIFEST_SCHEMA,
    NotOffered,
    Release,
    by_shard,
    choose_splits,
    in_parts,
    packages_of,
    require_parts,
)
from molmo_assets.stages.job import Job, Shard, manifest_file
from molmo_assets.stages.receipts import Receipt
from molmo_assets.stages.store import store_for_folder, store_for_repo

HOUSES_PER_BUCKET = 80

_Manifests = dict[tuple[str, str], str]
"""The name of each config and split's stored manifest."""


def take_snapshot(home: Home, recipe: Recipe, hub: Hub | None) -> tuple[Job, Receipt]:
    """`hub` is None for a folder source."""
    began = time.perf_counter()
    with explaining_os_errors(home.root):
        earlier = Job.find(home, recipe)
        try:
            job = _of_repo(home, recipe, hub, earlier) if hub else _of_folder(home, recipe)
        except NotOffered as error:
            raise UsageError(f"{recipe.label}: source.{error.key}: {error}") from None
        if job != earlier:
            job.save()
    counts = {
        "shards": len(job.shards),
        "packages": sum(shard.packages for shard in job.shards),
        "bytes": sum(shard.bytes for shard in job.shards),
    }
    notes = {"source": job.store.origin} | ({"commit": job.commit} if job.commit else {})
    content = fingerprint([(shard.key, shard.content, shard.rows) for shard in job.shards])
    return job, Receipt(content, counts, notes, [], round(time.perf_counter() - began, 3), reused=job == earlier)


def _of_repo(home: Home, recipe: Recipe, hub: Hub, earlier: Job | None) -> Job:
    source = recipe.source
    try:
        commit = hub.commit(source.revision)
    except UsageError as error:
        raise NotOffered("revision", str(error)) from None
    if earlier and earlier.commit == commit and all(earlier.manifest_file(s).exists() for s in earlier.shards):
        shards = earlier.shards
    else:
        release = Release(hub, commit)
        manifests = {}
        for pair in release.choose(source.configs, source.splits):
            manifests[pair] = name = fingerprint([file.content for file in release.manifests[pair]])
            if not manifest_file(home, name).exists():
                _store_manifest(home, name, release.manifest(*pair))
        absent = HubFile("", 0, "")

        def identify(packages: list[Package]) -> HubFile:
            first = packages[0]
            return release.files.get(shard_path(first.config, first.split, first.shard_id), absent)

        shards = tuple(_shards(home, recipe, manifests, identify))
    store = store_for_repo(home, hub.repo, source.revision, {shard.key: shard.content for shard in shards})
    return Job(home, recipe, store, commit, shards)


def _of_folder(home: Home, recipe: Recipe) -> Job:
    folder = recipe.source.folder or Path()
    houses, stamps = _houses_in(folder)
    wanted = choose_splits(houses, recipe.source.configs, recipe.source.splits, str(folder))
    sizes = {"/".join(pair): math.ceil(len(houses[pair]) / HOUSES_PER_BUCKET) for pair in wanted}
    store = store_for_folder(home, folder, sizes)
    manifests = {}
    for pair in wanted:
        buckets = store.buckets["/".join(pair)]
        placed = [replace(house, shard_id=int(fingerprint(house.path), 16) % buckets) for house in houses[pair]]
        rows = [{name: getattr(house, name) for name in MANIFEST_SCHEMA.names} for house in placed]
        manifests[pair] = name = fingerprint(rows)
        if not manifest_file(home, name).exists():
            _store_manifest(home, name, pa.Table.from_pylist(rows, MANIFEST_SCHEMA))

    def identify(packages: list[Package]) -> HubFile:
        content = fingerprint([stamps[package.path] for package in packages])
        return HubFile("", sum(package.size for package in packages), content)

    return Job(home, recipe, store, None, tuple(_shards(home, recipe, manifests, identify)))


def _houses_in(folder: Path) -> tuple[dict[tuple[str, str], list[Package]], dict[str, str]]:
    """Each house as a package, by config and split; and a fingerprint of each one's files, by path."""
    if not folder.is_dir():
        raise NotOffered("folder", f"{folder} is not a folder. Give a folder that holds houses with h5 files.")
    houses: dict[tuple[str, str], list[Package]] = defaultdict(list)
    stamps: dict[str, str] = {}
    places: dict[tuple[str, str, int, str], Path] = {}
    for house, batches in groupby(find_batch_files(folder), key=lambda file: file.path.parent):
        file = next(batches)
        other = places.setdefault((file.config, file.split, file.part, file.house), house)
        if other != house:
            raise NotOffered("folder", f"{other} and {house} are the same house. Choose a folder with one of them.")
        if (path := house.relative_to(folder).as_posix()) not in stamps:
            with os.scandir(house) as entries:
                found = [(e.name, e.stat()) for e in entries if e.name.endswith((".h5", ".mp4")) and e.is_file()]
            listing = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in found if name[0] != ".")
            stamps[path], size = fingerprint(listing), sum(size for _, size, _ in listing)
            houses[file.config, file.split].append(Package(file.config, file.split, path, 0, 0, size, size, file.part))
    if not houses:
        raise NotOffered("folder", f"{folder} holds no traj*.h5 files. Give a folder that holds houses.")
    return houses, stamps


def _store_manifest(home: Home, name: str, rows: pa.Table) -> None:
    write_tables(
        manifest_file(home, name),
        [rows],
        versioned(MANIFEST_SCHEMA),
    )


def _shards(
    home: Home, recipe: Recipe, manifests: _Manifests, identify: Callable[[list[Package]], HubFile]
) -> Iterator[Shard]:
    offered_parts = set()
    for (config, split), name in manifests.items():
        rows = read_table(manifest_file(home, name))
        offered_parts.update(rows["part"].unique().to_pylist())
        shards = by_shard(packages_of(in_parts(rows, recipe.source.parts), config, split))
        for shard_id, packages in list(shards.items())[: recipe.source.max_shards]:
            file = identify(packages)
            listed = fingerprint([(each.path, each.part, each.offset, each.size) for each in packages])
            size = sum(package.size for package in packages)
            yield Shard(config, split, shard_id, file.content, file.size, name, listed, len(packages), size)
    require_parts(recipe.source.parts, offered_parts)
