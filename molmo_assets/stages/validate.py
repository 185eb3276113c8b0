"""`validation_mask`: a verdict on each episode of a shard, kept as rows of the catalog."""

from collections import defaultdict
from typing import Any

from molmo_assets.catalog.tables import EPISODES, episode_rows, read_table, write_rows
from molmo_assets.compute.executor import Executor
from molmo_assets.errors import MISFITS, MolmoAssetsError, Reason
from molmo_assets.progress import Progress
from molmo_assets.quality.checks import Rules
from molmo_assets.source.layout import BatchFile
from molmo_assets.stages.fetch import batch_files
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.judging import Tally, describe_files, judge_described
from molmo_assets.stages.plan import shard_steps
from molmo_assets.stages.receipts import Outcome, Receipt, Step, by_size
from molmo_assets.stages.running import run_stage

WARN_ABOVE_INVALID = 0.25


def rules_of(job: Job) -> Rules:
    recipe, wanted = job.recipe, job.recipe.validation
    return Rules(
        wanted.min_steps,
        wanted.visibility,
        recipe.cameras,
        wanted.video,
        decoder=recipe.compute.decoder,
        trusted_masks=job.trusted_masks,
    )


def validate_shard(job: Job, shard: Shard, executor: Executor, progress: Progress) -> Receipt:
    def work(step: Step) -> Outcome:
        held, rules = batch_files(job, shard), rules_of(job)
        described = describe_files((each.file for each in held), rules, executor)
        for denied in (each for each in described if each.is_machine_fault):
            raise MolmoAssetsError(f"{shard.key}: {denied.error}")
        progress.begin("validate", sum(len(each.episodes) for each in described), "episodes")
        tally, unreadable = Tally(), defaultdict(list)
        rows: list[dict[str, Any]] = []
        for each, verdicts in zip(held, judge_described(described, rules, executor, progress), strict=True):
            tally.add(verdicts)
            h5 = each.file.path.relative_to(job.store.raw).as_posix()
            rows += episode_rows(verdicts, shard_id=shard.id, source=job.store.origin, package=each.package.path, h5=h5)
            if verdicts.error:
                unreadable[each.package.name].append(verdicts.error)
        for killed in (row for row in rows if row["reason"] == Reason.WORKER_KILLED):
            raise MolmoAssetsError(f"{shard.key}: {killed['detail']}")
        write_rows(step.file("parquet"), rows, EPISODES)

        warnings = [f"{shard.key}: {warning}" for warning in (*tally.unreadable_files, *tally.warnings())]
        if tally.reasons.total() > WARN_ABOVE_INVALID * tally.episodes:
            warnings.append(f"{shard.key}: {tally.reasons.total()} of {tally.episodes} episodes are invalid.")
        misfits = [row["detail"] for row in rows if row["reason"] in MISFITS and not tally.counts()["valid"]]
        warnings += misfits[:1]
        notes = {
            "reasons": dict(tally.reasons.most_common()),
            "unreadable_files": dict(unreadable),
            "misfit": next(iter(misfits), None),
        }
        return Outcome(tally.counts() | {"bytes": shard.bytes}, by_size(step.file("parquet")), notes, warnings)

    return run_stage(job, shard, "validation_mask", work)


def judged_episodes(job: Job, shard: Shard) -> list[dict[str, Any]]:
    """The shard's catalog rows, once it is validated."""
    rows: list[dict[str, Any]] = read_table(shard_steps(job, shard)["validation_mask"].file("parquet")).to_pylist()
    return rows


def batch_file_of(job: Job, row: dict[str, Any]) -> BatchFile:
    return BatchFile(job.store.raw / row["h5"], row["config"], row["split"], row["part"], row["house"])
