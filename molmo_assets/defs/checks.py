"""Asset checks. Most run inside their asset's step, where they cost no step of their own."""

import warnings
from collections.abc import Sequence

import dagster as dg

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.defs.naming import ResourceKeys, asset_key
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import Stage
from molmo_assets.io.home import Home
from molmo_assets.pipeline import planning as plan
from molmo_assets.pipeline.exporting.verify import Verification, find_exports, verify_export
from molmo_assets.pipeline.inspecting import audits
from molmo_assets.pipeline.rejections import why_nothing_is_kept
from molmo_assets.pipeline.running import why_blocked
from molmo_assets.pipeline.table import CATALOG, DOWNLOAD, INDEX, VALIDATION
from molmo_assets.pipeline.validating import WARN_ABOVE_INVALID
from molmo_assets.recipe.settings import Export, Recipe

_PROBLEMS_SHOWN = 20
_CHECKS = {
    "downloaded": {"package_count": "Every chosen package of the manifest was unpacked, and no other."},
    "validation_mask": {"invalid_share": "No more episodes are invalid than validate.max_invalid allows."},
    "trajectory_index": {"index_matches_masks": "The index lists exactly the episodes that the h5 files' masks pass."},
    "catalog": {
        "train_val_overlap": "No episode that is used for training has a duplicate in another split.",
        "keeps_episodes": "The recipe keeps at least one episode.",
    },
}

warnings.filterwarnings("ignore", "Specifying a partitions_def on an AssetCheckSpec", dg.PreviewWarning)


def specs_of(key: dg.AssetKey, partitions: dg.DynamicPartitionsDefinition | None) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            name, asset=key, description=about, blocking=name == "invalid_share", partitions_def=partitions
        )
        for name, about in _CHECKS.get(key.path[-1], {}).items()
    ]


def results_of(stage: Stage, job: Job, shard: Shard | None, receipt: Receipt) -> list[dg.AssetCheckResult]:
    if shard and stage.name == DOWNLOAD.name:
        return [_result(audits.packages_against_manifest(job, shard), listed=shard.packages)]
    if shard and stage.name == VALIDATION.name:
        return [invalid_share(job, shard, receipt)]
    if shard and stage.name == INDEX.name:
        return [_result(audits.index_against_masks(job, shard))]
    return [splits_apart(job), keeps_episodes(job)] if stage.name == CATALOG.name else []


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


def verify_check(
    home: Home, recipe: Recipe, export: Export, progress: Progress, keys: ResourceKeys
) -> dg.AssetChecksDefinition:
    @dg.asset_check(asset=asset_key(recipe, export.name), name="verify", required_resource_keys={keys.executor})
    def verify(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        """Every new or changed file has its checksum, and reads as its trainer expects."""
        report, executor = Verification(), getattr(context.resources, keys.executor)
        try:
            for folder in find_exports(home.export(recipe.name, export.name)):
                memory = home.recipe_state(recipe.name) / "verified" / export.name / f"{folder.name}.json"
                verify_export(folder, report, executor.for_recipe(home, recipe, "files"), progress, memory)
            problems = [f"{each['problem']}: {each['file']}: {each['detail']}" for each in report.problems]
        except MolmoAssetsError as error:
            problems = [str(error)]
        remedy = ["Delete those files and run again."] if problems else []
        return _result(problems[: _PROBLEMS_SHOWN - 1] + remedy, files=report.files, bytes=report.bytes)

    return verify
