"""What a converted shard leaves for publishing: a result for its own split, and one for what it holds out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from molmo_assets.core.digests import Checksum
from molmo_assets.core.stats import Summaries
from molmo_assets.engine.receipts import Step
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.base import Sample
from molmo_assets.formats.grouping import EpisodeSchema
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.settings import Export


@dataclass
class _Group:
    kinds: dict[EpisodeSchema, None] = field(default_factory=dict)
    stats: Summaries = field(default_factory=Summaries)
    buckets: dict[str, list[tuple[str, Sample]]] = field(default_factory=lambda: defaultdict(list))
    """Each sample with its episode's id."""
    packs: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class ShardResult:
    """Of one split, while the shard is converted."""

    groups: dict[str, _Group] = field(default_factory=lambda: defaultdict(_Group))
    episodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: list[dict[str, str]] = field(default_factory=list)
    dropped_fields: set[str] = field(default_factory=set)
    staged: dict[str, tuple[Path, Checksum]] = field(default_factory=dict)
    """By final name, where each file waits."""

    def stored(self) -> dict[str, Any]:
        return {
            "groups": {
                name: {"kinds": list(group.kinds), "stats": group.stats.stored(), "packs": group.packs}
                for name, group in self.groups.items()
            },
            "episodes": self.episodes,
            "files": {name: checksum for name, (_, checksum) in self.staged.items()},
            "skipped": self.skipped,
            "losses": sorted(self.dropped_fields),
        }

    def counts(self) -> dict[str, int]:
        return {
            "episodes": len(self.episodes),
            "samples": sum(len(pack["samples"]) for group in self.groups.values() for pack in group.packs),
            "skipped": len(self.skipped),
            "files": len(self.staged),
            "bytes": sum(checksum["bytes"] for _, checksum in self.staged.values()),
        }


def result_file(step: Step, shard: Shard, split: str) -> Path:
    return step.file("result.json" if split == shard.split else f"{split}.json")


def result_files(export: Export, split: str, ready: Iterable[ShardPlan]) -> Iterator[Path]:
    for each in ready:
        if split in each.done[export.shards_asset].notes.get("splits", [each.shard.split]):
            yield result_file(each.steps[export.shards_asset], each.shard, split)


def results_of(export: Export, split: str, ready: Iterable[ShardPlan]) -> Iterator[dict[str, Any]]:
    for path in result_files(export, split, ready):
        if (result := read_document(path)) is None:
            raise damage_in(path)
        yield result
