"""The home's Dagster instance. It records the work; losing it loses none."""

import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dagster as dg
from sqlalchemy.exc import DatabaseError

from molmo_assets.core.errors import FatalError, explaining_os_errors
from molmo_assets.defs.connections import lasting_connections
from molmo_assets.defs.naming import COMMAND_TAG
from molmo_assets.defs.postgres import instance_on_postgres, uses_postgres
from molmo_assets.io.files import write_bytes
from molmo_assets.io.home import Home
from molmo_assets.io.locks import require_record_locks

_CONFIG = b"""\
telemetry: {enabled: false}
nux: {enabled: false}
# A run is one shard, and already uses every core.
concurrency: {runs: {max_concurrent_runs: 2}}
# Capturing stdout costs two processes a step, and garbles progress bars.
compute_logs: {module: dagster._core.storage.noop_compute_log_manager, class: NoOpComputeLogManager}
"""
_MISREAD = re.compile(r"[?%*\[]")
_THIS_PROCESS = Path("/proc/self")
_UNFINISHED = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]


@contextmanager
def open_instance(home: Home) -> Iterator[dg.DagsterInstance]:
    try:
        with explaining_os_errors(home.root), home.lock("dagster"):
            if not home.dagster.exists():
                _create(home)
            elif not (home.dagster / "dagster.yaml").exists():
                write_bytes(home.dagster / "dagster.yaml", _CONFIG)
        if uses_postgres(config := home.dagster / "dagster.yaml"):
            with plain_path(home.dagster) as path, instance_on_postgres(config, path) as instance:
                yield instance
        else:
            with _instance_in(home.dagster) as instance, lasting_connections(instance):
                yield instance
    except (DatabaseError, sqlite3.DatabaseError) as error:
        require_record_locks(home.root)
        raise FatalError(
            f"{home.dagster}: Dagster cannot keep its records ({getattr(error, 'orig', error)}). If the disk is full, "
            "free some space and run again. If they are damaged, move that folder away, which loses only history."
        ) from None


@contextmanager
def plain_path(folder: Path) -> Iterator[str]:
    """A path to the folder that Dagster cannot misread, good in our children too until the block ends.

    Dagster pastes its folder unescaped into SQLite URLs and glob patterns. It stores no path, so any name will do.
    """
    if not _MISREAD.search(str(folder)):
        yield str(folder)
        return
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        alias = _THIS_PROCESS.resolve() / "fd" / str(descriptor)
        if not alias.is_dir():  # Only Linux has these links, which not even a kill leaves behind.
            alias = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="molmo-assets-")), "dagster")
            alias.symlink_to(folder.absolute())
        yield str(alias)


@contextmanager
def _instance_in(folder: Path) -> Iterator[dg.DagsterInstance]:
    with plain_path(folder) as path, dg.DagsterInstance.from_config(path) as instance:
        yield instance


def _create(home: Home) -> None:
    """Dagster cannot open databases that it was killed while creating, so they are renamed into place."""
    partial = home.root / ".dagster.partial"
    shutil.rmtree(partial, ignore_errors=True)
    write_bytes(partial / "dagster.yaml", _CONFIG)
    with _instance_in(partial) as instance:
        instance.get_runs_count()
        instance.all_asset_keys()
        instance.all_instigator_state()
    partial.rename(home.dagster)


def close_abandoned_runs(instance: dg.DagsterInstance, recipe: str) -> None:
    """A killed command leaves its run started for ever, holding a place in the queue.

    The caller must hold the recipe's run lock.
    """
    for run in instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED, tags={COMMAND_TAG: recipe})):
        instance.report_run_failed(run, "The command that started this run was killed.")


def close_runs_of_a_dead_server(instance: dg.DagsterInstance) -> None:
    """The caller must hold the home's UI lock. Sensors would otherwise wait for these for ever."""
    for run in instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED[1:])):
        if COMMAND_TAG not in run.tags:
            instance.report_run_failed(run, "The server that started this run has ended.")
    for run in instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELING])):
        instance.report_run_canceled(run, "The server that was stopping this run has ended.")
