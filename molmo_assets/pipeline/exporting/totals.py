"""What a split of an export holds, summed over its shards."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from molmo_assets.core.stats import Summaries
from molmo_assets.formats.description import frames_of
from molmo_assets.formats.grouping import EpisodeSchema
from molmo_assets.io.export_file import Files
from molmo_assets.pipeline.exporting.listed_files import count_scanned


@dataclass
class GroupTotals:
    kinds: dict[EpisodeSchema, None] = field(default_factory=dict)
    stats: Summaries = field(default_factory=Summaries)
    counts: Counter[str] = field(default_factory=lambda: Counter(episodes=0, frames=0, bytes=0))
    tasks: Counter[str] = field(default_factory=Counter)
    objects: Counter[str] = field(default_factory=Counter)

    def add_kinds_and_stats(self, stored: dict[str, Any]) -> None:
        self.kinds.update(dict.fromkeys(map(EpisodeSchema.from_stored, stored["kinds"])))
        self.stats.merge(Summaries.from_stored(stored["stats"]))

    def report(self) -> dict[str, Any]:
        by_name = {"tasks": self.tasks, "objects": self.objects}
        return {"counts": dict(self.counts)} | {name: dict(sorted(found.items())) for name, found in by_name.items()}


class Totals:
    def __init__(self, stride: int, scanned: tuple[str, ...]) -> None:
        self._stride, self._patterns = stride, scanned
        self.groups: dict[str, GroupTotals] = defaultdict(GroupTotals)
        self.counts = Counter(episodes=0, succeeded=0, samples=0, steps=0)
        self.sizes = Counter(files=0, bytes=0, scanned=0)
        """`scanned` counts the files that a trainer finds by looking."""
        self.skipped: list[dict[str, str]] = []
        self.dropped_fields: set[str] = set()

    def add_episodes(self, result: dict[str, Any]) -> None:
        """Of a shard's result."""
        for name, stored in result["groups"].items():
            (group := self.groups[name]).add_kinds_and_stats(stored)
            ids = [sample["episode_id"] for pack in stored["packs"] for sample in pack["samples"]]
            episodes = [result["episodes"][each] for each in set(ids)]
            self.counts["samples"] += len(ids)
            frames = sum(len(range(0, frames_of(each), self._stride)) for each in episodes)
            group.counts.update(episodes=len(episodes), frames=frames)
            group.tasks.update(each["task_type"] or "unknown" for each in episodes)
            group.objects.update(each["object"] or "unknown" for each in episodes)
        episodes = result["episodes"].values()
        succeeded, steps = sum(bool(each["success"]) for each in episodes), sum(each["steps"] for each in episodes)
        self.counts.update(episodes=len(episodes), succeeded=succeeded, steps=steps)
        self.skipped += result["skipped"]
        self.dropped_fields.update(result["losses"])

    def add_files(self, files: Files) -> None:
        """Call it when their groups are known."""
        size = sum(file["bytes"] for file in files.values())
        self.sizes.update(files=len(files), bytes=size, scanned=count_scanned(files, self._patterns))
        for name, group in self.groups.items():
            within = (file["bytes"] for path, file in files.items() if path.startswith(f"{name}/"))
            group.counts["bytes"] += sum(within) if name else size

    def stored(self) -> dict[str, Any]:
        groups = {
            name: {"kinds": list(map(vars, group.kinds)), "stats": group.stats.stored(), **group.report()}
            for name, group in self.groups.items()
        }
        left_out = {"skipped": self.skipped, "dropped_fields": sorted(self.dropped_fields)}
        return {"groups": groups, "counts": self.counts, "sizes": self.sizes, **left_out}

    def add_stored(self, stored: dict[str, Any]) -> None:
        for name, other in stored["groups"].items():
            (group := self.groups[name]).add_kinds_and_stats(other)
            group.counts.update(other["counts"])
            group.tasks.update(other["tasks"])
            group.objects.update(other["objects"])
        self.counts.update(stored["counts"])
        self.sizes.update(stored["sizes"])
        self.skipped += stored["skipped"]
        self.dropped_fields.update(stored["dropped_fields"])
