"""A repo's data sets as manifests. A package is one episode, and its row names the repo's files that it needs."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError, explaining_os_errors
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.io.lerobot_info import INFO_FILE, Description
from molmo_assets.sources.lerobot.episodes import Roles
from molmo_assets.sources.lerobot.layout import DEPTH, config_and_split
from molmo_assets.sources.lerobot.metadata import EPISODES_FILES, TASKS_FILES, Metadata, Placement
from molmo_assets.sources.manifests import MANIFEST_SCHEMA
from molmo_assets.sources.packages import NotOffered, Package
from molmo_assets.sources.repos import CONNECTIONS, RepoListing

_SCHEMA = pa.schema([*MANIFEST_SCHEMA, ("data_set", pa.dictionary(pa.int32(), pa.string())), ("episode", pa.string())])
_METADATA = (INFO_FILE, *TASKS_FILES.values(), *EPISODES_FILES.values())


class ListedDataSet(BaseModel):
    description: Description
    tasks: HubFile


class ListedEpisode(BaseModel):
    placement: Placement
    files: dict[str, HubFile]
    """By the placement's paths, as far as the repo has them."""
    row_bytes: int


class Listing(RepoListing):
    def __init__(self, hub: Hub, commit: str, roles: Roles) -> None:
        self.files = {file.path: file for file in hub.files(commit)}
        self._hub, self._commit = hub, commit
        self._rows: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
        self._shards: dict[tuple[str, str, int], list[str]] = defaultdict(list)
        found = (PurePosixPath(path) for path in sorted(self.files) if f"/{path}".endswith(f"/{INFO_FILE}"))
        roots = [path.parents[1] for path in found if len(path.parts) <= DEPTH + 2 and ".." not in path.parts]
        places: dict[tuple[str, str | None], PurePosixPath] = {}
        for root in (root for root in roots if not set(root.parents) & set(roots)):
            config, split = place = config_and_split(hub.repo.partition("/")[2], root)
            if (other := places.setdefault(place, root)) != root:
                raise NotOffered("repo", f"{other} and {root} in {hub.repo} would both be the config {config}.")
            metadata = self._metadata(root)
            if lack := roles.lack(metadata.info):
                raise NotOffered("options", f"{hub.repo / root} {lack}")
            self._add(root, metadata, config, split)
        if not self._rows:
            raise UsageError(
                f"{hub.repo} has no {INFO_FILE}, so it is no LeRobot data set. Check its name and revision."
            )
        self.splits = list(self._rows)

    def manifest_name(self, config: str, split: str) -> str:
        return fingerprint([(key, shard) for key, shard in self._shards.items() if key[:2] == (config, split)])

    def manifest(self, config: str, split: str) -> pa.Table:
        return pa.Table.from_pylist(self._rows[config, split], _SCHEMA)

    def shard_file(self, packages: Sequence[Package]) -> HubFile:
        episodes = self._shards[packages[0].config, packages[0].split, packages[0].shard_id]
        return HubFile("", sum(package.size for package in packages), fingerprint(episodes))

    def _metadata(self, root: PurePosixPath) -> Metadata:
        prefix = f"{root}/" if root.parts else ""
        names = (path.removeprefix(prefix) for path in self.files if path.startswith(f"{prefix}meta/"))
        wanted = [name for name in names if ".." not in name and any(fnmatchcase(name, each) for each in _METADATA)]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CONNECTIONS) as pool:

            def fetch(name: str) -> None:
                with explaining_os_errors(target := Path(folder, name)):
                    RemoteFile(self._hub, self._commit, self.files[prefix + name]).save(target)

            list(pool.map(fetch, wanted))
            return Metadata(Path(folder), str(self._hub.repo / root))

    def _add(self, root: PurePosixPath, metadata: Metadata, config: str, split: str | None) -> None:
        def file_at(path: str) -> HubFile | None:
            return self.files.get(str(root / path))

        tasks = self.files[str(root / metadata.tasks_file)]
        description = Description.model_validate_json(metadata.info.description)
        data_set = ListedDataSet(description=description, tasks=tasks).model_dump_json()
        common = fingerprint(data_set)
        for each, sizes in metadata.with_sizes(lambda path: file.size if (file := file_at(path)) else 0):
            files = {path: file for path in each.paths if (file := file_at(path))}
            episode = ListedEpisode(placement=each, files=files, row_bytes=sizes[0]).model_dump_json()
            own_split = split or metadata.info.split_of(each.index)
            values = each.name, each.shard, 0, sum(sizes), sum(sizes), 0, data_set, episode
            self._rows[config, own_split].append(dict(zip(_SCHEMA.names, values, strict=True)))
            self._shards[config, own_split, each.shard].append(fingerprint(common, episode))


def listed_shard(manifest: Path, shard_id: int) -> tuple[ListedDataSet, dict[str, ListedEpisode]]:
    """Its episodes are by their packages' paths."""
    table = _stored_manifest(manifest)
    rows = table.take((table["shard_id"].to_numpy() == shard_id).nonzero()[0]).to_pylist()
    episodes = {row["path"]: ListedEpisode.model_validate_json(row["episode"]) for row in rows}
    return ListedDataSet.model_validate_json(rows[0]["data_set"]), episodes


@lru_cache(maxsize=1)  # Its name is a fingerprint of its content.
def _stored_manifest(manifest: Path) -> pa.Table:
    return pq.ParquetFile(manifest, page_checksum_verification=True).read()
