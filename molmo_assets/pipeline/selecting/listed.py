"""`selection` for `select.from`: finds each listed episode's package, and scouts only for those that nothing places."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.catalog.package_table import PackageTable, Row, package_of
from molmo_assets.catalog.tables import SCOUTED, catalog_files
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.picks import store_picks
from molmo_assets.pipeline.selecting.scouting import scout_packages
from molmo_assets.recipe.episode_list import PLACE_COLUMNS, origin_of_list, read_episode_list
from molmo_assets.sources.packages import HELDOUT, Package

_IDS_NAMED = 3
_HOUSE = re.compile(r"house_\d+(?=(\.tar\.zst)?$)")


class ListSearch:
    """Where the listed episodes are, by the list itself and by all that the home knows."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.select.from_
        self.job, self.path = job, job.recipe.select.from_
        self.listed, self.packages = read_episode_list(self.path), dict(every_package(job))
        self.found: dict[Shard, dict[str, str]] = defaultdict(dict)
        """By shard and id, the name of its package."""
        self.missing = set(self.listed.ids)
        self._places = self.listed.places or _catalogued_places(job, self.listed.ids)
        self._look_at_places()
        self._unscouted: dict[Shard, list[Package]] = {}
        for shard in self._shards_to_search():
            self.look_at_scouted(shard)

    def unscouted(self) -> Iterator[tuple[Shard, list[Package]]]:
        """What may yet hold a missing episode. It ends as soon as none is missing."""
        for shard, packages in list(self._unscouted.items()):
            if self.missing and packages:
                yield shard, packages

    def look_at_scouted(self, shard: Shard) -> None:
        scouted = PackageTable(self.job.paths.scouted_file(shard), SCOUTED)
        names = {package.name for package in self.packages[shard]}
        for row in scouted.table.select(["episode_id", "part", "package"]).to_pylist():
            if row["episode_id"] in self.missing and package_of(row) in names:
                self._note(row["episode_id"], shard, package_of(row))
        is_trusted = not self.job.paths.full_scan_mark(shard).exists()
        known = {name for name, note in scouted.notes.items() if is_trusted or note["whole"]}
        self._unscouted[shard] = [package for package in self.packages[shard] if package.name not in known]

    def picks(self) -> dict[Shard, dict[str, Any]]:
        ranks = {episode_id: rank for rank, episode_id in enumerate(self.listed.ids)}
        return {
            shard: {"packages": sorted(set(own.values())), "episodes": sorted(own)}
            | ({"runs": _runs(own, ranks)} if self.listed.indexes else {})
            for shard, own in self.found.items()
        }

    def warnings(self) -> Iterator[str]:
        if self.missing and not any(self.unscouted()):
            yield self.shortfall()
        origin, source = origin_of_list(self.path), self.job.recipe.source
        commit = origin.get("source", {}).get("commit")
        if source.repo and self.listed.places and commit != self.job.commit:
            known = f"is of commit {commit}" if commit else "has no export.json beside it to name its commit"
            yield (
                f"{self.path} {known}, and this recipe reads {self.job.commit}. "
                "An episode's data may differ; `source.revision` chooses the commit."
            )
        if origin.get("split") == HELDOUT and not self.job.recipe.select.holdout:
            yield f"{self.path} was held out. Here it goes to train: copy their `select.holdout` and `seed`."

    def shortfall(self) -> str:
        named = [each for each in self.listed.ids if each in self.missing][:_IDS_NAMED]
        places = (self._places.get(each) for each in named)
        examples = (
            f"{each} (of {at['config']}/{at['split']})" if at else each for each, at in zip(named, places, strict=True)
        )
        return (
            f"{len(self.missing):,} of the {len(self.listed.ids):,} episodes in {self.path} are not in the recipe's "
            f"source, such as {', '.join(examples)}. Check the ids, and `source`: its configs, splits and parts."
        )

    def _note(self, episode_id: str, shard: Shard, package: str) -> None:
        self.found[shard][episode_id] = package
        self.missing.discard(episode_id)

    def _look_at_places(self) -> None:
        """An export names only the house, which its package is named after."""
        wanted = defaultdict(list)
        for episode_id, row in self._places.items():
            wanted[row["config"], row["split"], row["part"], row.get("package") or row["house"]].append(episode_id)
        for shard, packages in self.packages.items() if wanted else ():
            for package in packages:
                house = _HOUSE.search(package.path)
                for name in (package.path, package.path.rpartition("/")[2], house and house[0]):
                    for episode_id in wanted.pop((shard.config, shard.split, package.part, name), ()):
                        self._note(episode_id, shard, package.name)

    def _shards_to_search(self) -> Iterator[Shard]:
        """An episode that is known to be of another config, split or shard is no reason to scout this one."""
        places = [self._places.get(episode_id) for episode_id in self.missing]
        named = {(row["config"], row["split"], row["shard_id"]) for row in places if row}
        is_anywhere = not all(places) or self.job.is_folder  # A folder's buckets differ between homes.
        for shard in self.packages:
            if self.missing and (is_anywhere or (shard.config, shard.split, shard.id) in named):
                yield shard


def select_listed(context: Context) -> Outcome:
    job, search = context.job, ListSearch(context.job)
    episode_filter, errors, scouted = EpisodeFilter(job, set(search.listed.ids)), list[str](), 0
    for shard, packages in search.unscouted():
        if not scouted and not job.is_folder:
            context.progress.say(f"Scouting for {len(search.missing):,} listed episodes that this home does not know.")
        with job.lock(shard.key):
            errors += scout_packages(context, {shard: packages}, episode_filter).get(shard, ())
        search.look_at_scouted(shard)
        scouted += len(packages)
    if search.missing and errors:
        raise MolmoAssetsError(f"{len(search.missing):,} listed episodes are not found yet.\n{context.failure(errors)}")
    if not search.found:
        raise UsageError(f"{job.recipe.label}: select.from: {search.shortfall()}")
    counts = {
        "episodes": len(search.listed.ids) - len(search.missing),
        "not_found": len(search.missing),
        "shards": len(search.found),
        "packages_scouted": scouted,
        "bytes_fetched": context.bytes_read,
    }
    return Outcome(counts, store_picks(job, search.picks()), {}, list(search.warnings()))


def _catalogued_places(job: Job, ids: Collection[str]) -> dict[str, Row]:
    """A list is most often made from the home's own catalog, which also has what was downloaded without scouting."""
    with suppress(OSError, pa.ArrowException, KeyError):  # Scouting finds them all the same.
        is_listed = (pc.field("source") == job.store.origin) & pc.field("episode_id").isin(list(ids))
        with pq.ParquetFile(catalog_files(job.home.catalog)["episodes"], page_checksum_verification=True) as file:
            batches = file.iter_batches(columns=["episode_id", "source", *PLACE_COLUMNS])
            return {row["episode_id"]: row for batch in batches for row in batch.filter(is_listed).to_pylist()}
    return {}


def _runs(ids: Collection[str], ranks: Mapping[str, int]) -> list[list[str]]:
    """Those that follow each other in the list. Another shard's may have to go between two runs."""
    in_order = enumerate(sorted(ids, key=ranks.__getitem__))
    return [[each for _, each in run] for _, run in groupby(in_order, lambda pair: ranks[pair[1]] - pair[0])]
