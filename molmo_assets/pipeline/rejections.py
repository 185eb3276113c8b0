"""Why episodes were not kept: counted by reason, with an example of each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Self

from molmo_assets.core.errors import Reason
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.pipeline.planning import ShardPlan, selection_step

_EXPECTED = ("select.where", "select.commercial_only", Reason.SHIPPED_MASK)
"""These leave episodes out of any run, and so are no sign that something is wrong."""
_AS_REASONS_SAY = "Correct the recipe or the data, as these reasons say:"
_EPISODES_BEFORE_STOPPING, _SHARDS_BEFORE_STOPPING = 20, 3


@dataclass
class Rejections:
    kept: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    shards: int = 0
    """How many finished shards had a surprise."""

    @classmethod
    def among(cls, rows: Iterable[Mapping[str, Any]], unreadable_files: Iterable[str] = ()) -> Self:
        """Of rows with a `reason` and a `detail`. A file that cannot be opened counts as one episode."""
        found = cls()
        for row in rows:
            found.kept += not row["reason"]
            if row["reason"]:
                found.add(row["reason"], row["detail"])
        for sentence in unreadable_files:
            found.add(Reason.H5_UNREADABLE, sentence)
        return found

    @classmethod
    def noted_in(cls, receipt: Receipt) -> Self:
        """An earlier release noted none, and is taken to have kept some."""
        noted = receipt.notes.get("rejections", {"kept": 1, "counts": {}, "examples": {}})
        return cls(noted["kept"], Counter(noted["counts"]), dict(noted["examples"]))

    def note(self) -> dict[str, Any]:
        return {"rejections": {"kept": self.kept, "counts": dict(self.counts), "examples": self.examples}}

    def add(self, reason: str, example: str) -> None:
        self.counts[str(reason)] += 1
        self.examples.setdefault(str(reason), example)

    def merge(self, other: "Rejections") -> None:
        self.kept, self.shards = self.kept + other.kept, self.shards + other.shards
        self.counts += other.counts
        self.examples = other.examples | self.examples

    @property
    def surprises(self) -> dict[str, int]:
        return {reason: count for reason, count in self.counts.items() if reason not in _EXPECTED}

    def calls_for_a_stop(self, job: Job) -> bool:
        """Whether all so far were rejected for one reason, which the rest would most likely share."""
        is_enough = sum(self.surprises.values()) >= _EPISODES_BEFORE_STOPPING or self.shards >= _SHARDS_BEFORE_STOPPING
        if "select.where" in self.counts:  # A rare filter meets scattered damage long before its first match.
            is_enough = sum(self.surprises.values()) - self.counts[Reason.H5_UNREADABLE] >= _EPISODES_BEFORE_STOPPING
        return not self.kept and len(self.surprises) == 1 and is_enough and job.recipe.validation.max_invalid != 1

    def explain(self, job: Job, *, is_finished: bool) -> str:
        if not self.counts:
            return f"{job.recipe.label} keeps no episode: its source holds none. Check `source`."
        if is_finished:
            reasons = str(self)
            if self.counts.keys() == {"select.where"}:
                from molmo_assets.pipeline.selecting.hints import values_that_exist  # `status` must start quickly.

                reasons += values_that_exist(job)
            return f"{job.recipe.label} keeps no episode. {_AS_REASONS_SAY}\n{reasons}"
        remedy = "Correct the recipe or the data. If later episodes are sound, `validate: {max_invalid: 1}` goes on."
        return f"{job.recipe.label} stopped early: all episodes so far are rejected for one reason.\n{self}\n{remedy}"

    def __str__(self) -> str:
        counts = self.counts.most_common()
        return "\n".join(f"  {count:,} {reason}, such as {self.examples[reason]}" for reason, count in counts)


def rejections_of(job: Job, planned: ShardPlan) -> Rejections:
    """Of the episodes that the recipe wants from the shard, as far as they are known."""
    found = Rejections()
    # With `select`, validation also judges the other episodes of a chosen package.
    last = "trajectory_index" if job.recipe.select.is_used and not planned.blocked else "validation_mask"
    if last in planned.done:
        found = Rejections.noted_in(planned.done[last])
        if "scouted" in planned.done and not job.recipe.select.episodes:
            found.merge(replace(Rejections.noted_in(planned.done["scouted"]), kept=0))
        found.shards = bool(found.surprises)
    return found


def rejections_so_far(job: Job, shards: Iterable[ShardPlan]) -> Rejections:
    """Counts only until an episode is known to be kept."""
    if job.recipe.select.episodes:
        return Rejections.noted_in(receipt) if (receipt := selection_step(job).receipt()) else Rejections(kept=1)
    found = Rejections()
    for planned in shards:
        found.merge(rejections_of(job, planned))
        if found.kept:
            break
    return found


def why_nothing_is_kept(job: Job, shards: list[ShardPlan]) -> str | None:
    """None if an episode is kept, or may yet be."""
    found, is_finished = rejections_so_far(job, shards), all("trajectory_index" in each.done for each in shards)
    if found.kept or not (is_finished or found.calls_for_a_stop(job)):
        return None
    return found.explain(job, is_finished=is_finished)
