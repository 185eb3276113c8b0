"""What is left to do: wanted fingerprints against receipts. Nothing here changes data or uses the network."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from molmo_assets.digests import fingerprint
from molmo_assets.documents import is_outdated, read_document
from molmo_assets.recipe.registry import registered_recipes
from molmo_assets.recipe.settings import Export
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.receipts import Receipt, Step

# Raise a version when the same input gives another result, and that stage and those after it are redone.
STAGE_VERSIONS = {
    "selection": 2,
    "manifest": 1,
    "scouted": 1,
    "downloaded": 1,
    "validation_mask": 1,
    "trajectory_index": 1,
    "catalog": 2,
}


NEVER_CORRECTED = ("manifest", "downloaded")


def choice_fingerprints(packages: Iterable[str], episodes: Iterable[str]) -> list[str]:
    return [fingerprint(sorted(packages)), fingerprint(sorted(episodes))]


def shard_steps(job: Job, shard: Shard, foreseen: list[str] | None = None) -> dict[str, Step]:
    """By asset name, in order. No fingerprint holds the commit, which changes even for a README edit.

    `foreseen` is the choice that `scouted` would make, for a look ahead.
    """
    steps: dict[str, Step] = {}
    key = shard.key

    def step(stage: str, *ingredients: object) -> Step:
        wanted = fingerprint(STAGE_VERSIONS.get(stage), *ingredients)
        return steps.setdefault(stage, Step(wanted, f"{job.state}/{stage}/{key}", job.home.root))

    manifest, packages, episodes = step("manifest", key, shard.content, shard.rows), None, None
    if job.recipe.select.is_used:
        # Later stages follow the choice and not the filter, so a new filter leaves most shards as they are.
        choice = step("scouted", manifest.fingerprint, _choice_settings(job, shard)).receipt()
        packages, episodes = choice.notes["choice"] if choice else foreseen or ("unknown", "unknown")
    downloaded = step("downloaded", manifest.fingerprint, job.store.id, job.fetched_cameras, packages)
    # Verdicts belong to their settings, so every recipe with the same ones shares them.
    judged = fingerprint(STAGE_VERSIONS["validation_mask"], downloaded.fingerprint, job.validation_settings)
    steps["validation_mask"] = Step(judged, f"{job.store.state}/verdicts/{key}/{judged}", job.home.root)
    # A later release can correct verdicts. Only where it did are the stages that built on them redone.
    amended = (verdicts := steps["validation_mask"].receipt()) and verdicts.notes.get("amended")
    basis = [judged, amended] if amended else judged
    step("trajectory_index", basis, episodes, job.prepares_trainer and [job.owns_raw])
    for export in job.recipe.exports:
        step(export.shards_asset, basis, episodes, job.export_settings[export.name])
    return steps


def verdicts_file(job: Job, shard: Shard) -> Path:
    """The verdicts on all packages of the shard that any recipe has judged by this one's settings."""
    name = fingerprint(STAGE_VERSIONS["validation_mask"], shard.content, job.validation_settings)
    return job.store.state / "verdicts" / shard.key / f"packages-{name}.parquet"


def selection_step(job: Job) -> Step:
    return Step(fingerprint(STAGE_VERSIONS["selection"], job.selection_wanted), job.state / "selection", job.home.root)


def _choice_settings(job: Job, shard: Shard) -> object:
    select = job.recipe.select
    if select.episodes:
        return (job.picks or {}).get(shard.key)
    return select.where, job.commercial, job.validation_settings, job.disorder_mark(shard).exists(), *job.robot_name


def upstream_of(job: Job, stage: str) -> tuple[str, ...]:
    stages = job.recipe.shard_stages
    return stages[: stages.index(stage)] if stage in stages else stages


def invalid_share(verdicts: Receipt) -> float:
    """An h5 file that cannot be opened counts as one invalid episode, since it held at least one."""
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
        done = {stage: found for stage, found in done.items() if stage in upstream_of(job, "trajectory_index")}
    if "downloaded" not in done and job.recipe.keep_raw:
        done.pop("trajectory_index", None)  # An h5 file that is fetched again comes without our mask.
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
    terms = [source.licence, source.credit] if source.folder or source.licence or source.credit else []
    wanted = fingerprint(str(job.home.root), ready, job.recipe.select.changed(), export.to, *terms)
    return Step(wanted, job.state / export.name, job.home.root)


def states_of(shards: Iterable[ShardPlan]) -> list[States]:
    return [each.states for each in shards]


PlannedHome = list[tuple[Job, list[ShardPlan]]]


def catalog_step(job: Job) -> tuple[Step, PlannedHome]:
    """Recipes share the catalog, so it covers them all. Where their verdicts differ, `raw`'s owner speaks."""
    others = [recipe for recipe in registered_recipes(job.home).recipes if recipe.name != job.recipe.name]
    jobs = [job, *filter(None, (Job.find(job.home, recipe) for recipe in others))]
    jobs.sort(key=lambda each: (not each.owns_raw, each.recipe.name))
    planned = [(each, plan(each, check_files=False)) for each in jobs]
    if len(jobs) > 1:
        for each, shards in planned:
            _forget_replaced_shards(each, shards)
    shares = list(catalog_shares(planned).items())
    return _catalog_step_for(job, fingerprint(STAGE_VERSIONS["catalog"], shares)), planned


def _catalog_step_for(job: Job, wanted: str) -> Step:
    return Step(wanted, job.home.state / "catalog", job.home.root)


def _forget_replaced_shards(job: Job, shards: list[ShardPlan]) -> None:
    """Another recipe may have put another upload of a shard in its place."""
    for each in shards:
        if (
            job.recipe.keep_raw
            and job.ledger(each.shard).earlier_uploads()
            and not each.steps["downloaded"].is_intact()
        ):
            each.done.clear()


def catalog_shares(planned: PlannedHome) -> dict[str, str]:
    return {job.recipe.name: catalog_share(job, states_of(shards)) for job, shards in planned}


def catalog_share(job: Job, shards: Iterable[States]) -> str:
    """The fingerprint of what one recipe adds to the catalog."""
    stages = job.recipe.shard_stages[1:]
    return fingerprint([[shard[stage] for stage in stages] for shard in shards], job.picks, *job.robot_name)


def is_in_catalog(job: Job, share: str) -> bool:
    """Whether the catalog has this recipe's present work, however far the other recipes have moved on."""
    step = _catalog_step_for(job, "")
    merged = (read_document(step.file("receipt.json")) or {"notes": {}})["notes"].get("shares", {})
    return merged.get(job.recipe.name) == share and step.is_intact()
