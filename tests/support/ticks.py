"""Plays the daemon's part: evaluates a tick, and runs what it asks for in this process."""

import dagster as dg
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import InProcessCodeLocationOrigin, RemoteInstigatorOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, ScheduleInstigatorData
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin

from molmo_assets import build_definitions


class Daemon:
    def __init__(self, recipe, home, instance):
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
        with context:
            result = self.repository.get_sensor_def(name).evaluate_tick(context)
        self.cursors[name] = result.cursor
        return result.run_requests, result.skip_message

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
            job = self.repository.get_job(request.job_name)
            quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
            keys = {
                "tags": request.tags,
                "partition_key": request.partition_key,
                "asset_selection": request.asset_selection,
            }
            results.append(job.execute_in_process(quiet, self.instance, raise_on_error=False, **keys))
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
