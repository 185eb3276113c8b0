"""Asset checks. Most run inside their asset's step, where they cost no step of their own."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.progress import Progress
from molmo_assets.defs.naming import ResourceKeys, asset_key
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import Stage
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.export_file import read_description
from molmo_assets.io.home import Home
from molmo_assets.pipeline import planning as plan
from molmo_assets.pipeline.exporting.publish import publishing_lock
from molmo_assets.pipeline.exporting.standing import Standing, standing_of
from molmo_assets.pipeline.exporting.verify import Verification, verify_export
from molmo_assets.pipeline.inspecting import audits, leaks
from molmo_assets.pipeline.rejections import why_nothing_is_kept
from molmo_assets.pipeline.running import why_blocked
from molmo_assets.pipeline.table import CATALOG, DOWNLOAD, INDEX, VALIDATION
from molmo_assets.pipeline.validating import WARN_ABOVE_INVALID
from molmo_assets.recipe.settings import Export, Recipe

_PROBLEMS_SHOWN = 20
_NOT_RUN = "the recipe has not been run with its present source."
UP_TO_DATE, VERIFY, HOLDOUT = "up_to_date", "verify", "holdout"
_ABOUT_HOLDOUT = (
    "No value that select.holdout holds out occurs in the split train. If one does, do not train: run the recipe."
)
_CHECKS = {
    "downloaded": {
        "package_count": "Every chosen package of the manifest was unpacked. If not, materialize this shard again."
    },
    "validation_mask": {
        "invalid_share": "No more episodes are invalid than validate.max_invalid allows; without it, a warning above "
        "25%. If more are, read `rejected` on the shard's page. Then correct the recipe, or raise the limit."
    },
    "trajectory_index": {
        "index_matches_masks": "The index lists exactly the episodes that the h5 files' masks pass, as the MolmoBot "
        "trainer reads both. If not, another tool has edited the files: materialize this shard from `downloaded` on."
    },
    "catalog": {
        "train_val_overlap": "No training episode has a duplicate in another split. If one has, validation scores "
        "flatter the policy: leave it out with select.where.",
        "keeps_episodes": "The recipe keeps at least one episode. If not, correct what the reasons here point to.",
    },
}
_OF_EXPORTS = {
    UP_TO_DATE: "The export holds all that the recipe calls for now, and nothing else. If not, do not train on it "
    "yet: press Materialize all, or turn on the recipe's sensor.",
    VERIFY: "Every file has its checksum and reads as its trainer expects, and no stray file would be read. If not, "
    "materialize the export, which rebuilds the files.",
}

warnings.filterwarnings("ignore", "Specifying a partitions_def on an AssetCheckSpec", dg.PreviewWarning)


def specs_of(
    recipe: Recipe, key: dg.AssetKey, partitions: dg.DynamicPartitionsDefinition | None
) -> list[dg.AssetCheckSpec]:
    more = _of_holdout(recipe) if key.path[-1] == CATALOG.name else {}
    return [
        dg.AssetCheckSpec(
            name, asset=key, description=about, blocking=name == "invalid_share", partitions_def=partitions
        )
        for name, about in (_CHECKS.get(key.path[-1], {}) | more).items()
    ]


def _of_holdout(recipe: Recipe) -> dict[str, str]:
    return {HOLDOUT: _ABOUT_HOLDOUT} if recipe.select.holdout else {}


def results_of(stage: Stage, job: Job, shard: Shard | None, receipt: Receipt) -> list[dg.AssetCheckResult]:
    if shard and stage.name == DOWNLOAD.name:
        return [_result(audits.packages_against_manifest(job, shard), listed=shard.packages)]
    if shard and stage.name == VALIDATION.name:
        return [invalid_share(job, shard, receipt)]
    if shard and stage.name == INDEX.name:
        return [_result(audits.index_against_masks(job, shard))]
    if stage.name != CATALOG.name:
        return []
    apart = [_result(leaks.held_out_in_training(job), name=HOLDOUT)] if job.recipe.select.holdout else []
    return [splits_apart(job), keeps_episodes(job), *apart]


def worst_results(stage: Stage, job: Job) -> list[dg.AssetCheckResult]:
    """Over every shard, for a stage with partitions. Those have one check at most."""
    done = ((each.shard, each.done.get(stage.name)) for each in plan.plan(job, check_files=False))
    results = (result for shard, receipt in done if receipt for result in results_of(stage, job, shard, receipt))
    return sorted(results, key=lambda result: result.passed)[:1]


def invalid_share(job: Job, shard: Shard, verdicts: Receipt) -> dg.AssetCheckResult:
    share = plan.invalid_share(verdicts)
    if why := why_blocked(job, shard, verdicts):
        return _result([why], share=share)
    is_high = share > WARN_ABOVE_INVALID and job.recipe.validation.max_invalid is None and not job.picks
    problems = [f"{share:.0%} of the episodes are invalid."] if is_high else []
    return _result(problems, dg.AssetCheckSeverity.WARN, share=share)


def splits_apart(job: Job) -> dg.AssetCheckResult:
    return _result(audits.leaks_between_splits(job), dg.AssetCheckSeverity.WARN, name="train_val_overlap")


def keeps_episodes(job: Job) -> dg.AssetCheckResult:
    why = why_nothing_is_kept(job, plan.plan(job, check_files=False))
    return _result([why] if why else [], name="keeps_episodes")


def _result(
    problems: Sequence[str],
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR,
    *,
    name: str | None = None,
    **numbers: float,
) -> dg.AssetCheckResult:
    found = {"problems_found": len(problems), "problems": dg.MetadataValue.json(list(problems[:_PROBLEMS_SHOWN]))}
    return dg.AssetCheckResult(passed=not problems, check_name=name, severity=severity, metadata=numbers | found)  # type: ignore[arg-type]


def export_checks(
    home: Home, recipe: Recipe, export: Export, progress: Progress, keys: ResourceKeys
) -> dg.AssetChecksDefinition:
    key = asset_key(recipe, export.name)

    @dg.multi_asset_check(
        name=f"{key.to_python_identifier()}_{VERIFY}",
        specs=[
            dg.AssetCheckSpec(name, asset=key, description=about)
            for name, about in (_OF_EXPORTS | _of_holdout(recipe)).items()
        ],
        required_resource_keys={keys.executor},
        can_subset=True,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        job, asked = Job.find(home, recipe), {each.name for each in context.selected_asset_check_keys}
        if VERIFY in asked:
            executor = getattr(context.resources, keys.executor).for_recipe(home, recipe, "files")
            # Publishing has just read the new files. Whoever runs the check alone wants them all read.
            in_full = key not in context.job_def.asset_layer.selected_asset_keys
            yield (
                _verified(job, export, executor, progress, in_full=in_full) if job else _result([_NOT_RUN], name=VERIFY)
            )
        if HOLDOUT in asked:
            yield _result(leaks.held_out_in_export(job, export) if job else [_NOT_RUN], name=HOLDOUT)
        if UP_TO_DATE in asked:
            why_not = standing_of(job, export).why_not if job else _NOT_RUN
            yield _result([why_not] if why_not else [], dg.AssetCheckSeverity.WARN, name=UP_TO_DATE)

    return check


def _verified(
    job: Job, export: Export, executor: Executor, progress: Progress, *, in_full: bool
) -> dg.AssetCheckResult:
    try:
        with publishing_lock(job, export):
            folders = {split: job.paths.export_folder(export, split) for split in job.export_splits(*job.shards)}
            splits = [split for split, folder in sorted(folders.items()) if _has_been_published(folder)]
            report = Verification()
            for folder in map(folders.__getitem__, splits):
                if in_full:
                    verify_export(folder, report, executor, progress)
                else:  # The standing shows any change to a file since publishing passed it.
                    counts = Counter[str]((read_description(folder) or {}).get("counts"))
                    report.files, report.bytes = report.files + counts["files"], report.bytes + counts["bytes"]
            standing = standing_of(job, export)
    except MolmoAssetsError as error:
        return _result([str(error)], name=VERIFY)
    problems = report.sentences() or ([str(standing.why_not)] if standing.is_damaged or not splits else [])
    remedy = ["Materialize the export, or run its recipe. Either rebuilds the files."] if problems else []
    return _result(problems[: _PROBLEMS_SHOWN - 1] + remedy, name=VERIFY, files=report.files, bytes=report.bytes)


def _has_been_published(folder: Path) -> bool:
    return any((folder / name).exists() for name in (EXPORT_FILE, EPISODES_FILE))


def record_standing(instance: dg.DagsterInstance, key: dg.AssetKey, standing: Standing | None) -> None:
    """Keeps an export's checks true between its runs. `standing` is None if the recipe has no snapshot."""
    if instance.fetch_materializations(key, limit=1).records:
        why_not = standing.why_not if standing else _NOT_RUN
        record_check(instance, dg.AssetCheckKey(key, UP_TO_DATE), why_not, dg.AssetCheckSeverity.WARN)
        if standing and (standing.is_damaged or standing.receipt):
            record_check(instance, dg.AssetCheckKey(key, VERIFY), why_not if standing.is_damaged else None)


def record_check(
    instance: dg.DagsterInstance,
    key: dg.AssetCheckKey,
    problem: str | None,
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR,
) -> None:
    """Without a run, and only if Dagster shows another verdict."""
    shown, result = _latest(instance, key), _result([problem] if problem else [])
    # A check that has failed may have said more than we know here.
    if shown and shown.passed == result.passed and (key.name == VERIFY or shown.metadata == result.metadata):
        return
    target = None
    for record in instance.fetch_materializations(key.asset_key, limit=1).records:
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
    instance.report_runless_asset_event(
        dg.AssetCheckEvaluation(key.asset_key, key.name, result.passed, result.metadata, target, severity)
    )


def has_failed(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> bool:
    return (shown := _latest(instance, key)) is not None and not shown.passed


def _latest(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> dg.AssetCheckEvaluation | None:
    record = instance.event_log_storage.get_latest_asset_check_execution_by_key([key]).get(key)
    event = record.event.dagster_event if record and record.event else None
    found = event and event.event_specific_data
    return found if isinstance(found, dg.AssetCheckEvaluation) else None
