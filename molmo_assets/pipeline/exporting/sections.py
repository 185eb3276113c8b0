"""An export is listed by sections: runs of shards whose share of the listing is kept ready to be copied.

So when one shard changes, publishing reads the results of its section and of no other.
"""

import posixpath
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import orjson

from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Blob
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.export_file import Files, encoded_files
from molmo_assets.pipeline.exporting.derived import Put, derived
from molmo_assets.pipeline.exporting.owned_files import is_private
from molmo_assets.pipeline.exporting.results import result_files, results_of
from molmo_assets.pipeline.exporting.totals import Totals
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.settings import Export

SHARDS_IN_A_SECTION = 16
_VERSION = 1
"""Raise it when a section, or what is derived from one, would hold something else."""
_PLACE_OF_A_SAMPLE = ("key", "episode_id", "file")


@dataclass(frozen=True)
class ListedShard:
    planned: ShardPlan
    file_count: int
    groups: list[str]
    private_folders: list[str]
    listing: Blob
    """Its piece of export.json. The others are JSON."""
    names: Blob
    """Of all its files, the private ones too."""
    private_files: Blob
    episode_ids: Blob
    packs: Blob
    """By group: `Packed`'s fields, the first episode's id, and `piece` for one that shards may share."""


@dataclass(frozen=True)
class Section:
    stem: Path
    fingerprint: str
    shards: list[ListedShard]
    totals: Blob


def json_of(blob: Blob) -> Any:
    return orjson.loads(blob.read())


def sections_of(job: Job, export: Export, split: str, ready: Sequence[ShardPlan]) -> Iterator[Section]:
    """The caller has the publishing lock."""
    scanned = load_format(export).scanned
    for _, run in groupby((each for each in ready if any(result_files(export, split, [each]))), _section_of):
        name = fingerprint((shards := list(run))[0].shard.key)
        results = [each.done[export.shards_asset].result for each in shards]
        wanted = fingerprint(_VERSION, scanned, results, list(map(_stamp, result_files(export, split, shards))))
        stem, totals = _folder(job, export, split) / name, Totals(export.frame_stride, scanned)
        kept = derived(stem, wanted, partial(_write, results_of(export, split, shards), totals))
        listed = [
            ListedShard(each, count, groups, folders, **{part: kept.blob(span) for part, span in spans.items()})
            for each, (count, groups, folders, spans) in zip(shards, kept.facts["shards"], strict=True)
        ]
        yield Section(stem, wanted, listed, kept.blob(kept.facts["totals"]))


def drop_other_sections(job: Job, export: Export, split: str, sections: Sequence[Section]) -> None:
    kept, folder = {each.stem.name for each in sections}, _folder(job, export, split)
    for path in folder.glob("*"):
        if path.name.partition(".")[0] not in kept:
            path.unlink(missing_ok=True)
    if not kept:
        shutil.rmtree(folder, ignore_errors=True)


def _folder(job: Job, export: Export, split: str) -> Path:
    return job.state / "sections" / export.name / split


def _section_of(planned: ShardPlan) -> tuple[str, str, int]:
    return planned.shard.config, planned.shard.split, planned.shard.id // SHARDS_IN_A_SECTION


def _stamp(result_file: Path) -> tuple[int, int]:
    try:
        found = result_file.stat()
    except FileNotFoundError:
        raise damage_in(result_file) from None
    return found.st_size, found.st_mtime_ns


def _write(results: Iterator[dict[str, Any]], totals: Totals, put: Put) -> dict[str, Any]:
    shards = []
    for result in results:
        names = list(files := result["files"])
        private: Files = {name: files.pop(name) for name in filter(is_private, names)}
        totals.add_episodes(result)
        totals.add_files(files)
        packs = {name: list(map(_outline, group["packs"])) for name, group in result["groups"].items()}
        parts = {"names": names, "private_files": private, "episode_ids": list(result["episodes"]), "packs": packs}
        spans = {"listing": put(encoded_files(files))} | {name: put(orjson.dumps(each)) for name, each in parts.items()}
        shards.append((len(names), list(packs), sorted(set(map(posixpath.dirname, private))), spans))
    return {"shards": shards, "totals": put(orjson.dumps(totals.stored()))}


def _outline(pack: dict[str, Any]) -> dict[str, Any]:
    distinct = Counter(
        orjson.dumps({name: fact for name, fact in sample.items() if name not in _PLACE_OF_A_SAMPLE})
        for sample in pack["samples"]
    )
    return pack | {
        "samples": len(pack["samples"]),
        "sample_facts": [(orjson.loads(facts), count) for facts, count in distinct.items()],
        "first_episode": pack["samples"][0]["episode_id"],
    }
