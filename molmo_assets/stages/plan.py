"""What is left to do: wanted fingerprints against receipts. Nothing here writes or uses the network."""

from dataclasses import dataclass

from molmo_assets.files import fingerprint
from molmo_assets.formats.registry import FORMAT_VERSIONS
from molmo_assets.recipe.registry import registered_recipes
from molmo_assets.recipe.settings import SHARD_STAGES, Export
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.receipts import Receipt, Step

# Raise a version when the same input gives another result, and that stage and those after it are redone.
STAGE_VERSIONS = {"manifest": 1, "downloaded": 1, "validation_mask": 1, "trajectory_index": 1, "catalog": 1}


def shard_steps(job: Job, shard: Shard) -> dict[str, Step]:
    """By asset name, in order. No fingerprint holds the commit, which changes even for a README edit."""

    def step(stage: str, *ingredients: object) -> Step:
        wanted = fingerprint(STAGE_VERSIONS.get(stage), *ingredients)
        return Step(wanted, job.state / stage / shard.key, job.home.root)

    manifest = step("manifest", shard.key, shard.content, shard.rows)
    downloaded = step("downloaded", manifest.fingerprint, job.store.id, job.fetched_cameras)
    # Verdicts belong to their settings, so every recipe with the same ones shares them.
    judged = step("validation_mask", downloaded.fingerprint, job.validation_settings).fingerprint
    validation = Step(judged, job.store.state / "verdicts" / shard.key / judged, job.home.root)
    index = step("trajectory_index", judged, job.trainer_folder == job.store.raw)
    exports = {
        export.shards_asset: step(export.shards_asset, judged, _export_settings(job, export))
        for export in job.recipe.exports
    }
    return dict(zip(SHARD_STAGES, (manifest, downloaded, validation, index), strict=True)) | exports


def _export_settings(job: Job, export: Export) -> str:
    # The order of the recipe's cameras changes no verdict, but it numbers an export's views.
    return fingerprint(FORMAT_VERSIONS[export.format], export.changed(leave_out=("name",)), job.recipe.cameras)


def upstream_of(stage: str) -> tuple[str, ...]:
    return SHARD_STAGES[: SHARD_STAGES.index(stage)] if stage in SHARD_STAGES else SHARD_STAGES


def invalid_share(verdicts: Receipt) -> float:
    """An h5 file that cannot be opened counts as one invalid episode, since it held at least one."""
    counts = verdicts.counts
    return (counts["invalid"] + counts["unreadable_files"]) / max(1, counts["episodes"] + counts["unreadable_files"])


def is_blocked(job: Job, verdicts: Receipt | None) -> bool:
    limit = job.recipe.validation.max_invalid
    return limit is not None and verdicts is not None and invalid_share(verdicts) > limit


@dataclass(frozen=True)
class ShardPlan:
    shard: Shard
    steps: dict[str, Step]
    done: dict[str, Receipt]
    blocked: bool
    """Whether it has more invalid episodes than the recipe allows."""

    def state_of(self, stage: str) -> tuple[str, str | None]:
        """All that a fan-in needs to tell whether this shard has changed."""
        return self.steps[stage].fingerprint, self.done[stage].result if stage in self.done else None

    @property
    def pending(self) -> list[str]:
        return [
            stage for stage in self.steps if stage not in self.done or (self.blocked and stage == "validation_mask")
        ]


def plan_shard(job: Job, shard: Shard, *, check_files: bool = True) -> ShardPlan:
    steps = shard_steps(job, shard)
    receipts = {stage: step.receipt() for stage, step in steps.items()}
    done = {
        stage: found for stage, found in receipts.items() if found and (not check_files or steps[stage].is_intact())
    }
    if "downloaded" not in done:
        done.pop("trajectory_index", None)  # An h5 file that is fetched again comes without our mask.
    if blocked := is_blocked(job, done.get("validation_mask")):
        done = {stage: found for stage, found in done.items() if stage in upstream_of("trajectory_index")}
    return ShardPlan(shard, steps, done, blocked)


def plan(job: Job, *, check_files: bool = True) -> list[ShardPlan]:
    """`check_files=False` trusts the receipts, without looking for the files that they list."""
    return [plan_shard(job, shard, check_files=check_files) for shard in job.shards]


def publish_step(job: Job, export: Export, shards: list[ShardPlan]) -> Step:
    stage = export.shards_asset
    ready = [each.state_of(stage) for each in shards]
    # Some formats state their own absolute path, so a home that has moved is published again.
    return Step(fingerprint(str(job.home.root), ready), job.state / export.name, job.home.root)


PlannedHome = list[tuple[Job, list[ShardPlan]]]


def catalog_step(job: Job) -> tuple[Step, PlannedHome]:
    """Recipes share the catalog, so it covers them all. Where their verdicts differ, `raw`'s owner speaks."""
    others = [recipe for recipe in registered_recipes(job.home).recipes if recipe.name != job.recipe.name]
    jobs = [job, *filter(None, (Job.find(job.home, recipe) for recipe in others))]
    jobs.sort(key=lambda each: (each.trainer_folder != each.store.raw, each.recipe.name))
    planned = [(each, plan(each, check_files=False)) for each in jobs]
    states = []
    for each, shards in planned:
        for shard in shards:
            is_contested = len(jobs) > 1 and each.store.ledger(shard.shard.key, shard.shard.content).earlier_uploads()
            if is_contested and not shard.steps["downloaded"].is_intact():
                shard.done.clear()  # Another recipe has put another upload of the shard in its place.
            states.append([each.recipe.name, *map(shard.state_of, SHARD_STAGES[1:])])
    return Step(fingerprint(STAGE_VERSIONS["catalog"], states), job.home.state / "catalog", job.home.root), planned
