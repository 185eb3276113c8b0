"""What is left to do: wanted fingerprints against receipts. Nothing here changes data or uses the network."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt, Step
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import Basis, steps_of
from molmo_assets.io.documents import is_outdated, read_document
from molmo_assets.pipeline.table import CATALOG, SELECTION, VALIDATION, stages_of, upstream_of
from molmo_assets.recipe.settings import Export

NEVER_CORRECTED = ("manifest", "downloaded")


def choice_fingerprints(packages: Iterable[str], episodes: Iterable[str], **arrangement: object) -> list[str]:
    """`arrangement` says where in the exports the episodes go. What is empty adds nothing."""
    return [
        fingerprint(sorted(packages)),
        fingerprint(sorted(episodes), *(each for each in sorted(arrangement.items()) if each[1])),
    ]


def shard_steps(job: Job, shard: Shard, foreseen: list[str] | None = None) -> dict[str, Step]:
    """By asset name, in order."""
    return steps_of(stages_of(job.recipe, "shard"), Basis(job, shard, foreseen))


def verdicts_file(job: Job, shard: Shard) -> Path:
    """The verdicts on all packages of the shard that any recipe has judged by this one's settings."""
    name = fingerprint(VALIDATION.version, shard.content, job.fingerprints.validation)
    return job.store.state / "verdicts" / shard.key / f"packages-{name}.parquet"


def selection_step(job: Job) -> Step:
    return Step(fingerprint(SELECTION.version, job.selection_wanted), job.state / "selection", job.home.root)


def invalid_share(verdicts: Receipt) -> float:
    """A recording that cannot be opened counts as one invalid episode, since it held at least one."""
    counts = verdicts.counts
    return (counts["invalid"] + counts["unreadable_files"]) / max(1, counts["episodes"] + counts["unreadable_files"])


def is_blocked(job: Job, verdicts: Receipt | None) -> bool:
    # A quota takes a few episodes from each shard, so there the limit is on the selection as a whole.
    limit = None if job.recipe.select.episodes else job.recipe.validation.max_invalid
    return limit is not None and verdicts is not None and invalid_share(verdicts) > limit


States = Mapping[str, Sequence[str | None]]
"""By stage, the fingerprints wanted and reached: all that a fan-in needs to tell whether a shard has changed."""


@dataclass(frozen=True)
class ShardPlan:
    shard: Shard
    steps: dict[str, Step]
    done: dict[str, Receipt]
    blocked: bool
    """Whether it has more invalid episodes than the recipe allows."""

    @property
    def states(self) -> States:
        return {
            stage: (step.fingerprint, self.done[stage].result if stage in self.done else None)
            for stage, step in self.steps.items()
        }

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release did some of its work, which has not been checked against later corrections."""
        return any(is_outdated(done.notes) for stage, done in self.done.items() if stage not in NEVER_CORRECTED)

    @property
    def pending(self) -> list[str]:
        if self.is_outdated:
            return list(self.steps)  # Any of them may turn out to need redoing.
        return [
            stage for stage in self.steps if stage not in self.done or (self.blocked and stage == "validation_mask")
        ]


def plan_shard(job: Job, shard: Shard, *, check_files: bool = True, foreseen: list[str] | None = None) -> ShardPlan:
    steps = shard_steps(job, shard, foreseen)
    receipts = {stage: step.receipt() for stage, step in steps.items()}
    done = {
        stage: found for stage, found in receipts.items() if found and (not check_files or steps[stage].is_intact())
    }
    if blocked := is_blocked(job, done.get("validation_mask")):
        done = {stage: found for stage, found in done.items() if stage in upstream_of(job.recipe, "trajectory_index")}
    if "downloaded" not in done and job.recipe.keep_raw:
        done.pop("trajectory_index", None)  # A recording that is fetched again comes without our mask.
    elif (evicted := receipts["downloaded"]) and not job.recipe.keep_raw:
        readers = ("validation_mask", *(export.shards_asset for export in job.recipe.exports))
        if blocked or all(stage in done for stage in readers):
            done["downloaded"] = evicted  # Nothing needs its files, so their absence is no reason to fetch.
    return ShardPlan(shard, steps, done, blocked)


def plan(job: Job, *, check_files: bool = True) -> list[ShardPlan]:
    """`check_files=False` trusts the receipts, without looking for the files that they list."""
    return [plan_shard(job, shard, check_files=check_files) for shard in job.shards]


def publish_step(job: Job, export: Export, shards: Iterable[States]) -> Step:
    ready = [each[export.shards_asset] for each in shards]
    # Some formats state their own absolute path, so a home that has moved is published again.
    source = job.recipe.source
    stated = source.changed(leave_out=("local_dir", "poll_seconds", "settle_seconds")), job.recipe.validation.changed()
    chosen = job.recipe.select.changed(), *job.fingerprints.episode_list
    wanted = fingerprint(str(job.home.root), ready, *chosen, export.changed(), *stated)
    return Step(wanted, job.state / export.name, job.home.root)


def states_of(shards: Iterable[ShardPlan]) -> list[States]:
    return [each.states for each in shards]


def catalog_step_for(job: Job, wanted: str) -> Step:
    return Step(wanted, job.home.state / "catalog", job.home.root)


def catalog_share(job: Job, shards: Iterable[States]) -> str:
    """The fingerprint of what one recipe adds to the catalog."""
    stages = upstream_of(job.recipe, CATALOG.name)[1:]
    return fingerprint([[shard[stage] for stage in stages] for shard in shards], job.picks, *job.fingerprints.catalog)


def is_in_catalog(job: Job, share: str) -> bool:
    """Whether the catalog has this recipe's present work, however far the other recipes have moved on."""
    step = catalog_step_for(job, "")
    merged = (read_document(step.file("receipt.json")) or {"notes": {}})["notes"].get("shares", {})
    return merged.get(job.recipe.name) == share and step.is_intact()
