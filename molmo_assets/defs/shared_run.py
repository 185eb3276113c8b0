"""One Dagster run for all the shards of a quota or a list, which records each partition as a run of its own would.

Those take a few episodes from each of very many shards, and a run costs more than a few episodes do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.events import StepMaterializationData

from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.core.progress import Progress
from molmo_assets.core.stopping import Stopped
from molmo_assets.defs import checks
from molmo_assets.defs.links import browser_links
from molmo_assets.defs.metadata import metadata_of
from molmo_assets.defs.naming import COMMAND_TAG, QUIET, asset_key, name_of, partitions_of
from molmo_assets.defs.resources import DecodeExecutor, HubResource
from molmo_assets.defs.turns import inside_dagster
from molmo_assets.defs.versions import Versions, latest_record
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.stage import Stage
from molmo_assets.pipeline import work
from molmo_assets.pipeline.exporting.export import SharedDecode
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.runner import RunReport
from molmo_assets.pipeline.table import export_of, names_of, stages_of

_STEP = "shards"


@dataclass(frozen=True)
class Setback:
    """What is left for a run of the shard's own, since only that can show a partition as failed."""

    stages: Sequence[str]
    error: Exception | None
    """Of the first of them. None if its check fails."""


@dataclass
class SharedRun:
    instance: dg.DagsterInstance
    versions: Versions
    hub: HubResource
    executor: DecodeExecutor
    progress: Progress
    report: RunReport
    run: dg.DagsterRun | None = None

    def during(self, work: Callable[[], None]) -> None:
        recipe, errors = self.versions.recipe, list[BaseException]()

        @dg.op(name=_STEP)
        def step(context: dg.OpExecutionContext) -> None:
            self.run = context.run
            try:
                work()
            except BaseException as error:
                errors.append(error)
                raise

        @dg.job(name=name_of(recipe, "chosen_shards"))
        def job() -> None:
            step()

        try:
            result = job.execute_in_process(QUIET, self.instance, raise_on_error=False, tags={COMMAND_TAG: recipe.name})
        finally:
            self.run = None
        if not result.success:
            is_interrupt = not errors or isinstance(errors[0], dg.DagsterExecutionInterruptedError)
            raise KeyboardInterrupt if is_interrupt else errors[0]

    def perform(self, job: Job, stages: Sequence[str], key: str) -> Setback | None:
        recipe, records = job.recipe, dict[str, dg.EventLogRecord | None]()
        chosen = [stage for stage in stages_of(recipe) if stage.name in stages]
        shared_decode = SharedDecode([export_of(recipe, stage) for stage in chosen if stage.export])
        for place, stage in enumerate(chosen):
            left, repo = [each.name for each in chosen[place:]], recipe.source.repo if stage.fetches else None
            try:
                with (
                    explaining_os_errors("molmo-assets"),
                    self.hub.connect(repo) as hub,
                ):
                    context = Context(job, hub, self.executor.for_recipe(job.home, recipe, stage.uses), self.progress)
                    receipt = work.perform(stage, context, key, shared_decode)
                    results = checks.results_of(stage, job, job.shard(key), receipt)
            except Stopped:
                raise
            except Exception as error:
                return Setback(left, error)
            self.report.add(stage.name, receipt.counts, receipt.warnings, reused=receipt.reused)
            if not all(result.passed for result in results):
                return Setback(left, None)
            with inside_dagster():
                for name in set(stage.after) - records.keys():
                    partition = key if name in names_of(recipe, "shard") else None
                    records[name] = latest_record(self.instance, asset_key(recipe, name), partition)
                parents = [records[name] for name in stage.after]
                records[stage.name] = self._record(job, stage, key, receipt, parents, results)
        return None

    def _record(
        self,
        job: Job,
        stage: Stage,
        key: str,
        receipt: Receipt,
        parents: Sequence[dg.EventLogRecord | None],
        results: Sequence[dg.AssetCheckResult],
    ) -> dg.EventLogRecord:
        asset, tags = asset_key(job.recipe, stage.name), self.versions.tags(stage.name, receipt.fingerprint, parents)
        metadata = metadata_of(receipt) | browser_links(job.home, job.recipe, stage, key)
        made = dg.AssetMaterialization(asset, None, metadata, key, tags)
        self._log(dg.DagsterEventType.ASSET_MATERIALIZATION, StepMaterializationData(made))
        record = latest_record(self.instance, asset, key)
        assert record
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
        for spec, result in zip(checks.specs_of(job.recipe, asset, partitions_of(job.recipe)), results, strict=True):
            verdict = result.passed, result.metadata, target, result.severity
            evaluation = dg.AssetCheckEvaluation(asset, spec.name, *verdict, blocking=spec.blocking, partition=key)
            self._log(dg.DagsterEventType.ASSET_CHECK_EVALUATION, evaluation)
        return record

    def _log(self, kind: dg.DagsterEventType, content: StepMaterializationData | dg.AssetCheckEvaluation) -> None:
        """At once. A step's own `log_event` waits for the step to end."""
        assert self.run
        event = dg.DagsterEvent(kind.value, self.run.job_name, event_specific_data=content, step_key=_STEP)
        self.instance.report_dagster_event(event, self.run.run_id)
