"""A repo's split at one commit. It is kept in the cache, for when the hub is out of reach."""

from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError, explaining_os_errors
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.parquet import versioned, write_tables
from molmo_assets.loaders.episodes.options import RootOptions, checked
from molmo_assets.recipe.settings import SourceSettings
from molmo_assets.sources.base import Source, load_source
from molmo_assets.sources.manifests import by_shard, choose_splits, packages_of
from molmo_assets.sources.packages import NotOffered
from molmo_assets.sources.repos import RepoListing


@dataclass(frozen=True)
class Snapshot:
    commit: str
    format: str
    manifests: dict[str, str]
    """By config, the name of its stored copy."""
    shards: list[tuple[str, int, int, str]]
    """Each one's config, id, size and hash."""


def take_snapshot(hub: Hub, options: RootOptions, cache_dir: Path) -> Snapshot:
    wanted = hub.repo.lower(), options.revision, options.format, options.config, options.split
    with explaining_os_errors(file := cache_dir / "snapshots" / f"{fingerprint(*wanted)}.json"):
        earlier = Snapshot(**fields) if (fields := read_document(file)) else None
        commit = hub.commit(options.revision, earlier.commit if earlier else None)
        is_stored = earlier and all(manifest_file(cache_dir, name).exists() for name in earlier.manifests.values())
        if earlier and is_stored and hub.why_offline:
            return earlier
        snapshot = _listed(hub, commit, options, cache_dir)
        if not hub.why_offline:  # A download may yet grow.
            write_document(file, vars(snapshot))
        return snapshot


def manifest_file(cache_dir: Path, name: str) -> Path:
    return cache_dir / "manifests" / f"{name}.parquet"


def source_of(repo: str, format: str) -> Source:
    return load_source(Path(), checked(SourceSettings, {"repo": repo, "format": format}))


def _listed(hub: Hub, commit: str, options: RootOptions, cache_dir: Path) -> Snapshot:
    format, listing = _listing(hub, commit, options.format)
    configs = [config for config, _ in choose_splits(listing.splits, options.config, [options.split], hub.repo)]
    if options.config is None and len(configs) > 1:
        names = ", ".join(configs)
        raise UsageError(f"{hub.repo} has several configs, whose robots may differ. Give `config` from: {names}.")
    snapshot = Snapshot(commit, format, {}, [])
    for config in configs:
        rows = listing.manifest(config, options.split)
        snapshot.manifests[config] = name = listing.manifest_name(config, options.split)
        write_tables(manifest_file(cache_dir, name), [rows], versioned(rows.schema))
        for shard_id, packages in by_shard(packages_of(rows, config, options.split)).items():
            file = listing.shard_file(packages)
            snapshot.shards.append((config, shard_id, file.size, file.content))
    return snapshot


def _listing(hub: Hub, commit: str, format: str | None) -> tuple[str, RepoListing]:
    refusals = []
    for name in [format] if format else ["molmobot", "lerobot"]:
        repo = source_of(hub.repo, name).repo
        try:
            return name, repo.listing(hub, commit)
        except NotOffered:
            raise
        except UsageError as error:
            refusals.append(str(error))
    raise UsageError("\n".join(refusals))
