"""`forget`, with Dagster's records of the recipe."""

from contextlib import ExitStack

import dagster as dg
from filelock import Timeout

from molmo_assets.core.errors import UsageError, explaining_os_errors
from molmo_assets.defs.instance import close_abandoned_runs, open_instance
from molmo_assets.defs.naming import UNFINISHED
from molmo_assets.pipeline.forgetting import Forgetting
from molmo_assets.recipe.settings import identifier


def forget_recipe(forgetting: Forgetting) -> None:
    home, name = forgetting.home, forgetting.name
    busy = UsageError(f"{name} is being run. Wait for that to end, or stop it, and then forget it.")
    with explaining_os_errors(home.root), ExitStack() as stack:
        try:
            stack.enter_context(home.run_lock(name).acquire(blocking=False))
        except Timeout:
            raise busy from None
        instance = stack.enter_context(open_instance(home))
        close_abandoned_runs(instance, name)
        if _is_served(forgetting) and _has_unfinished_runs(instance, name):
            raise busy
        forgetting.carry_out()
        # A later recipe of this name must not start out green.
        if keys := instance.get_asset_keys(prefix=[name]):
            instance.wipe_assets([key for key in keys if key.path[0] == name])
        for key in instance.get_dynamic_partitions(partitions := f"{identifier(name)}_shards"):
            instance.delete_dynamic_partition(partitions, key)


def _is_served(forgetting: Forgetting) -> bool:
    try:
        with forgetting.home.lock("ui").acquire(blocking=False):
            return False
    except Timeout:
        return True


def _has_unfinished_runs(instance: dg.DagsterInstance, name: str) -> bool:
    runs = instance.get_runs(dg.RunsFilter(statuses=UNFINISHED))
    jobs = {f"{identifier(name)}_{kind}" for kind in ("shard", "selection", "publish")}
    return any(run.job_name in jobs or any(key.path[0] == name for key in run.asset_selection or ()) for run in runs)
