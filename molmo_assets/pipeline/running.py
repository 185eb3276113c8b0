"""What every per-shard stage does around its own work: lock, check what it builds on, note a failure."""

import time
from collections.abc import Callable
from pathlib import Path

from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.planning import (
    NEVER_CORRECTED,
    ShardPlan,
    invalid_share,
    is_blocked,
    plan_shard,
    shard_steps,
)
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.table import upstream_of


def run_stage(
    job: Job, shard: Shard, stage: str, work: Callable[[Step], Outcome], needs: tuple[str, ...] | None = None
) -> Receipt:
    """Does `work` unless a receipt shows it done."""
    with explaining_os_errors(job.home.root), job.lock(shard.key):
        steps = shard_steps(job, shard)
        upstream = upstream_of(job.recipe, stage) if needs is None else needs

        def checked_work() -> Outcome:
            for earlier in upstream:
                if not steps[earlier].is_done():
                    raise MolmoAssetsError(
                        f"{job.recipe.name}/{earlier} is missing or out of date for {shard.key}. "
                        "Materialize it first, or use `molmo-assets run`."
                    )
            return work(steps[stage])

        try:
            if stage not in NEVER_CORRECTED:
                _refuse_outdated_work(job, shard, stage, steps)
            if "validation_mask" in upstream:
                require_usable_verdicts(job, shard, steps["validation_mask"].receipt())
            receipt = steps[stage].bring_up_to_date(checked_work)
        except MolmoAssetsError as error:
            _note_failure(job, shard, stage, error)
            job.pins.release()
            raise
        _failure_file(job, shard, stage).unlink(missing_ok=True)
        if not receipt.reused and (read_document(job.state / "fatal.json") or {}).get("stage") == stage:
            end_pause(job)
        if not job.recipe.keep_raw and not plan_shard(job, shard).pending:
            raw_cache.release(job, shard.key)
        elif stage == "validation_mask" and is_blocked(job, receipt):
            job.pins.release()
        return receipt


def _refuse_outdated_work(job: Job, shard: Shard, stage: str, steps: dict[str, Step]) -> None:
    if stage == "scouted":
        if steps[stage].outdated_receipt():
            steps[stage].forget()  # Choosing again costs little.
    elif steps[stage].outdated_receipt() or steps["validation_mask"].outdated_receipt():
        raise MolmoAssetsError(
            f"An earlier release worked on {shard.key}. Materialize {job.recipe.name}/downloaded first, which finds "
            "what this release corrects, or use `molmo-assets run`."
        )


def require_usable_verdicts(job: Job, shard: Shard, verdicts: Receipt | None) -> None:
    if why := why_blocked(job, shard, verdicts):
        raise MolmoAssetsError(why)
    if verdicts and verdicts.notes["misfit"] and not fits_some_shard(job, "validation_mask", "valid"):
        raise UsageError(
            f"{job.recipe.label} fits no episode of {shard.key}. {verdicts.notes['misfit']} Check `cameras` and "
            "`validate.visibility`; for several robots, write `cameras: {franka: [...], rby1: [...]}`.\n"
            f"{Rejections.noted_in(verdicts)}"
        )


def fits_some_shard(job: Job, stage: str, count: str) -> bool:
    """Camera sets vary, so one shard that a recipe does not fit is a mistake only while no other fits."""
    receipts = (shard_steps(job, shard)[stage].receipt() for shard in job.shards)
    return any(receipt and receipt.counts[count] for receipt in receipts)


def last_failure(job: Job, planned: ShardPlan, stage: str) -> str | None:
    if stage == "validation_mask" and planned.blocked:
        return why_blocked(job, planned.shard, planned.done[stage])
    failure = read_document(_failure_file(job, planned.shard, stage))
    return failure["error"] if failure else None


def recent_fatal_error(job: Job, seconds: float) -> str | None:
    noted = read_document(job.state / "fatal.json")
    return noted["error"] if noted and time.time() - noted["at"] < seconds else None


def end_pause(job: Job) -> None:
    (job.state / "fatal.json").unlink(missing_ok=True)


def _failure_file(job: Job, shard: Shard, stage: str) -> Path:
    return job.state / stage / f"{shard.key}.failure.json"


def _note_failure(job: Job, shard: Shard, stage: str, error: MolmoAssetsError) -> None:
    try:
        write_document(_failure_file(job, shard, stage), {"error": str(error)})
        if isinstance(error, FatalError):
            write_document(job.state / "fatal.json", {"error": str(error), "at": time.time(), "stage": stage})
    except OSError:
        return  # As on a full disk. The first error is the one to show.


def why_blocked(job: Job, shard: Shard, verdicts: Receipt | None) -> str | None:
    if not (verdicts and is_blocked(job, verdicts)):
        return None
    reasons = ", ".join(f"{count} {reason}" for reason, count in verdicts.notes["reasons"].items())
    return (
        f"{shard.key} is blocked: {invalid_share(verdicts):.0%} of its episodes are invalid ({reasons}), above "
        f"validate.max_invalid in {job.recipe.label}. Raise that limit to use the valid ones."
    )
