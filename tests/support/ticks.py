"""Plays the daemon's part: evaluates a tick, and runs what it asks for in this process."""

from unittest import mock

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.loader import LoadingContextForTest
from dagster._core.remote_origin import InProcessCodeLocationOrigin, RemoteInstigatorOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, ScheduleInstigatorData
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin

from molmo_assets import MolmoAssetsError, build_definitions
from molmo_assets.defs import automation

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Daemon:
    def __init__(self, recipe, home, instance):
        self.recipe, self.home = recipe, home
        self.definitions, self.instance, self.cursors, self.spent = (
            build_definitions(recipe, home=home),
            instance,
            {},
            set(),
        )
        self.repository = self.definitions.get_repository_def()
        self.resources = {"hub": self.definitions.resources["hub"]}

    def tick(self, name):
        """The requests, and the reason if there are none."""
        context = dg.build_sensor_context(
            self.instance,
            self.cursors.get(name),
            definitions=self.definitions,
            resources=self.resources,
            instance_ref=self.instance.get_ref(),
        )
        with context, mock.patch.object(automation, "_REST_AFTER_LOOKING", 0):
            result = self.repository.get_sensor_def(name).evaluate_tick(context)
        self.cursors[name] = result.cursor
        return result.run_requests, result.skip_message

    def failure_of(self, name):
        with pytest.raises(MolmoAssetsError) as raised:
            self.tick(name)
        return str(raised.value)

    def reloaded(self):
        """As a run's process finds the definitions, and the UI after a reload."""
        return build_definitions(self.recipe, home=self.home).get_repository_def()

    def materialize(self, *stages, partition=None):
        """As the button does."""
        keys = [dg.AssetKey([self.recipe.stem, stage]) for stage in stages]
        job = self.reloaded().get_implicit_global_asset_job_def()
        return job.execute_in_process(
            QUIET, self.instance, raise_on_error=False, asset_selection=keys, partition_key=partition
        )

    def stale(self):
        """The stages that Dagster marks, in the graph or on a partition."""
        graph, found = self.reloaded().asset_graph, set()
        resolver = CachingStaleStatusResolver(self.instance, graph, LoadingContextForTest(self.instance))
        for node in graph.asset_nodes:
            keys = self.instance.get_dynamic_partitions(node.partitions_def.name) if node.partitions_def else [None]
            if any(resolver.get_status(node.key, key) != StaleStatus.FRESH for key in keys):
                found.add(node.key.path[1])
        return found

    def check(self, stage, name):
        """The problems that its latest result shows."""
        key = dg.AssetCheckKey(dg.AssetKey([self.recipe.stem, stage]), name)
        evaluation = self.instance.event_log_storage.get_latest_asset_check_execution_by_key([key])[key].evaluation
        problems = evaluation.metadata["problems"].value
        assert evaluation.passed != bool(problems)
        return "\n".join(problems)

    def page(self, stage):
        event = self.instance.get_latest_materialization_event(dg.AssetKey([self.recipe.stem, stage]))
        return {name: entry.value for name, entry in event.asset_materialization.metadata.items()}

    def schedule(self, name):
        with dg.build_schedule_context(
            self.instance, repository_def=self.repository, resources=self.resources
        ) as context:
            return self.repository.get_schedule_def(name).evaluate_tick(context).run_requests

    def launch(self, requests):
        results = []
        for request in requests:
            assert request.run_key not in self.spent
            self.spent.add(request.run_key)
            job = self.reloaded().get_job(request.job_name)
            keys = {
                "tags": request.tags,
                "partition_key": request.partition_key,
                "asset_selection": request.asset_selection,
            }
            results.append(job.execute_in_process(QUIET, self.instance, raise_on_error=False, **keys))
        return results

    def turn(self, name):
        """The shard numbers or job names that a tick ran."""
        self.launch(requests := self.tick(name)[0])
        return [int(each.partition_key[-5:]) if each.partition_key else each.job_name for each in requests]

    def turn_on(self, schedule):
        location = InProcessCodeLocationOrigin(LoadableTargetOrigin(module_name="molmo_assets.cli.location"))
        origin = RemoteInstigatorOrigin(RemoteRepositoryOrigin(location, "__repository__"), schedule)
        data = ScheduleInstigatorData("0 2 * * *", 0.0)
        self.instance.add_instigator_state(
            InstigatorState(origin, InstigatorType.SCHEDULE, InstigatorStatus.RUNNING, data)
        )
