"""`hub_snapshot`: pins the source to a commit, and finds the shards that the recipe asks for."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from molmo_assets.catalog.commercial import COMMERCIAL_FILE, store_commercial_list
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError, explaining_os_errors
from molmo_assets.engine.job import Job
from molmo_assets.engine.paths import manifest_file
from molmo_assets.engine.raw_store import store_for_folder, store_for_repo
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.io.parquet import is_readable, versioned, write_tables
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.recipe.settings import Recipe
from molmo_assets.sources.base import load_source
from molmo_assets.sources.folders import list_folder
from molmo_assets.sources.manifests import (
    MANIFEST_SCHEMA,
    by_shard,
    choose_splits,
    in_parts,
    packages_of,
    read_manifest,
    require_parts,
)
from molmo_assets.sources.packages import NotOffered, Package, shard_key
from molmo_assets.sources.repos import RepoListing

HOUSES_PER_BUCKET = 80

_Manifests = dict[tuple[str, str], str]
"""The name of each config and split's stored manifest."""


def take_snapshot(home: Home, recipe: Recipe, hub: Hub | None, settle_s: float = 0) -> tuple[Job, Receipt]:
    """`hub` is None for a folder source. There, houses that changed in the last `settle_s` seconds are left out."""
    began, earlier = time.perf_counter(), Job.find(home, recipe)
    with explaining_os_errors(home.root):
        if (job := look_at_source(home, recipe, hub, earlier, keep=True, settle_s=settle_s)) != earlier:
            job.save()
    counts = {
        "shards": len(job.listed),
        "packages": sum(shard.packages for shard in job.listed),
        "bytes": sum(shard.bytes for shard in job.listed),
    }
    counts |= {"offline": 1} if job.offline_remark else {}
    notes = {"source": job.store.origin} | ({"commit": job.commit} if job.commit else {})
    notes |= {"note": " ".join(job.source_remarks)} if job.source_remarks else {}
    content = fingerprint([(shard.key, shard.content, shard.rows) for shard in job.listed], job.commercial)
    warnings = job.source_remarks if job.offline_remark else []
    return job, Receipt(content, counts, notes, warnings, round(time.perf_counter() - began, 3), reused=job == earlier)


def look_at_source(
    home: Home, recipe: Recipe, hub: Hub | None, earlier: Job | None, *, keep: bool, settle_s: float = 0
) -> Job:
    """Without `keep`, it stores nothing but copies of manifests."""
    try:
        return _of_repo(home, recipe, hub, earlier, keep) if hub else _of_folder(home, recipe, earlier, keep, settle_s)
    except NotOffered as error:
        doubt = " The hub is out of reach, so files that `hf download` has not fetched may be unknown."
        raise UsageError(
            f"{recipe.label}: source.{error.key}: {error}{doubt * bool(hub and hub.why_offline)}"
        ) from None


def _of_repo(home: Home, recipe: Recipe, hub: Hub, earlier: Job | None, keep: bool) -> Job:
    source = recipe.source
    try:
        hub.look_in(source.local_dir, home.state / "checksums")
    except UsageError as error:
        raise UsageError(f"{recipe.label}: source.{error}") from None
    try:
        commit = hub.commit(source.revision, earlier.commit if earlier else None)
    except UsageError as error:
        raise NotOffered("revision", str(error)) from None
    copies = {shard.manifest for shard in earlier.listed} | {earlier.commercial} if earlier else set()
    is_provisional = bool(earlier and earlier.is_provisional)
    is_usable = all(_is_stored(home, name) for name in copies if name)
    may_list_more = is_provisional and (not hub.why_offline or hub.local.held(commit))
    if earlier and earlier.commit == commit and is_usable and not may_list_more:
        shards, commercial = earlier.listed, earlier.commercial
    else:
        is_provisional = bool(hub.why_offline) and hub.local.tree(commit) is None
        listing = load_source(Path(), source).repo.listing(hub, commit)
        commercial = _commercial_list(home, recipe, hub, commit, listing) if recipe.select.commercial_only else None
        manifests = {}
        for pair in choose_splits(listing.splits, source.chosen_configs, source.splits, hub.repo):
            manifests[pair] = name = listing.manifest_name(*pair)
            if not _is_stored(home, name):
                _store_manifest(home, name, listing.manifest(*pair))
        shards = tuple(_shards(home, recipe, manifests, listing.shard_file))
    contents = {shard.key: shard.content for shard in shards}
    store = store_for_repo(home, hub.repo, source.revision, contents, keep=keep, format=source.format)
    remark = hub.offline_remark(commit)
    return Job(home, recipe, store, commit, shards, commercial, is_provisional=is_provisional, offline_remark=remark)


def _commercial_list(home: Home, recipe: Recipe, hub: Hub, commit: str, listing: RepoListing) -> str:
    label = f"{hub.repo}/{COMMERCIAL_FILE}"
    if (file := listing.files.get(COMMERCIAL_FILE)) is None:
        raise UsageError(f"{recipe.label}: select.commercial_only: there is no {label}. Use a revision that has it.")
    if not _is_stored(home, name := fingerprint(file.content)):
        store_commercial_list(RemoteFile(hub, commit, file).read_all(), manifest_file(home, name), label)
    return name


def _is_stored(home: Home, name: str) -> bool:
    """Later stages cannot mend a manifest."""
    return is_readable(manifest_file(home, name))


def _of_folder(home: Home, recipe: Recipe, earlier: Job | None, keep: bool, settle_s: float) -> Job:
    folder = recipe.source.folder or Path()
    mirrors = (Path(each.to.removeprefix("file://")) for each in recipe.exports if each.to)
    # The home may be the folder itself, so its parts are named too.
    outputs = [home.root, home.state, home.root / "exports", home.root / "trainer", *mirrors]
    found = list_folder(load_source(folder, recipe.source), settle_s, outputs)
    # A published house that is being added to must not leave the exports. Its bucket stays as it was.
    known = every_package(earlier) if earlier and found.unsettled else ()
    waiting = {shard: own for shard, own in known if any(package.path in found.unsettled for package in own)}
    contents = {shard.key: shard.content for shard in waiting}
    houses = found.packages | {(s.config, s.split): found.packages[s.config, s.split] for s in waiting}
    wanted = choose_splits(houses, recipe.source.chosen_configs, recipe.source.splits, str(folder))
    sizes = {"/".join(pair): math.ceil(len(houses[pair]) / HOUSES_PER_BUCKET) for pair in wanted}
    if earlier and waiting:  # More buckets would move its houses.
        sizes |= earlier.store.buckets
    store = store_for_folder(home, folder, sizes, keep=keep)
    manifests = {}
    for pair in wanted:
        buckets = store.buckets["/".join(pair)]
        placed = houses[pair]
        if not found.has_own_shards:
            placed = [replace(house, shard_id=int(fingerprint(house.path), 16) % buckets) for house in placed]
        placed = [house for house in placed if shard_key(*pair, house.shard_id) not in contents]
        placed += [house for shard, own in waiting.items() if (shard.config, shard.split) == pair for house in own]
        rows = [{name: getattr(house, name) for name in MANIFEST_SCHEMA.names} for house in placed]
        manifests[pair] = name = fingerprint(rows)
        if not _is_stored(home, name):
            _store_manifest(home, name, pa.Table.from_pylist(rows, MANIFEST_SCHEMA))

    def identify(packages: list[Package]) -> HubFile:
        key = shard_key(packages[0].config, packages[0].split, packages[0].shard_id)
        content = contents.get(key) or fingerprint([found.stamps[package.path] for package in packages])
        return HubFile("", sum(package.size for package in packages), content)

    configs = recipe.source.chosen_configs
    unread = {split for config, split in houses if configs is None or config in configs} - set(recipe.source.splits)
    shards = tuple(_shards(home, recipe, manifests, identify))
    return Job(home, recipe, store, None, shards, unread_splits=tuple(sorted(unread)))


def _store_manifest(home: Home, name: str, rows: pa.Table) -> None:
    write_tables(manifest_file(home, name), [rows], versioned(rows.schema))


def _shards(
    home: Home, recipe: Recipe, manifests: _Manifests, identify: Callable[[list[Package]], HubFile]
) -> Iterator[Shard]:
    source, offered_parts = recipe.source, defaultdict[str, set[int]](set)
    for (config, split), name in manifests.items():
        rows = read_manifest(manifest_file(home, name))
        offered_parts[config].update(rows["part"].unique().to_pylist())
        shards = by_shard(packages_of(in_parts(rows, source.parts_of(config)), config, split))
        for shard_id, packages in list(shards.items())[: recipe.source.max_shards]:
            file = identify(packages)
            listed = fingerprint([(each.path, each.part, each.offset, each.size) for each in packages])
            size = sum(package.size for package in packages)
            yield Shard(config, split, shard_id, file.content, file.size, name, listed, len(packages), size)
    if isinstance(source.parts, dict):
        for config, offered in offered_parts.items():
            require_parts(source.parts_of(config), offered, config)
    else:
        require_parts(source.parts, set().union(*offered_parts.values()))
