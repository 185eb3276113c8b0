"""The Dagster UI and daemon for a home, as a process group of their own."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import requests
from filelock import Timeout

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.defs.instance import close_abandoned_runs, close_runs_of_a_dead_server, open_instance, plain_path
from molmo_assets.defs.naming import register_partitions
from molmo_assets.defs.versions import Versions
from molmo_assets.engine.job import Job
from molmo_assets.io.home import HOME_VARIABLE, Home
from molmo_assets.recipe.registry import current_recipes

_HOST = "127.0.0.1"
_SHUTDOWN_S = 2
"""Dagster's own ending takes half a minute. Nothing of ours minds a kill."""
_WATCH_S = 2
_RELOAD = "mutation {reloadWorkspace {__typename}}"


def serve_ui(
    home: Home, port: int, module: str, on_ready: Callable[[str], None], on_ending: Callable[[], None]
) -> None:
    """Serves the definitions in `module` until this process is interrupted or told to end."""
    require_free_port(port)
    try:
        with home.lock("ui").acquire(blocking=False):
            _tidy_instance(home)
            with plain_path(home.dagster) as dagster_home:
                _serve(home, dagster_home, port, module, on_ready, on_ending)
    except Timeout:
        raise UsageError(f"A UI is already running for {home.root}. Use that one, or stop it first.") from None


def _serve(
    home: Home,
    dagster_home: str,
    port: int,
    module: str,
    on_ready: Callable[[str], None],
    on_ending: Callable[[], None],
) -> None:
    loaded = _recipes_now(home)
    log = home.dagster / "ui.log"
    # Dagster ends when this pipe closes, so it cannot outlive us, even if we are killed.
    watched, held = os.pipe()
    command = [sys.executable, "-m", "dagster", "dev", "-m", module, "-h", _HOST, "-p", str(port)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--shutdown-pipe", str(watched)],
            pass_fds=[watched],
            cwd=home.dagster,
            env=os.environ | {"DAGSTER_HOME": dagster_home, HOME_VARIABLE: str(home.root)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    os.close(watched)
    try:
        url = f"http://{_HOST}:{port}"
        while process.poll() is None and not _answers(f"{url}/server_info"):
            time.sleep(0.3)
        if process.poll() is None:
            on_ready(url)
        while process.poll() is None:
            time.sleep(_WATCH_S)
            if (now := _recipes_now(home)) != loaded and _answers(f"{url}/graphql", _RELOAD):
                loaded = now
        raise MolmoAssetsError(f"Dagster stopped by itself. {log} says why.")
    except KeyboardInterrupt:
        on_ending()
    finally:
        _end_group(process)
        os.close(held)


def require_free_port(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with --port."
        ) from None


def _tidy_instance(home: Home) -> None:
    with open_instance(home) as instance:
        close_runs_of_a_dead_server(instance)
        for recipe in current_recipes(home).recipes:
            register_partitions(instance, recipe, Job.find(home, recipe))
            with suppress(Timeout), home.run_lock(recipe.name).acquire(blocking=False):
                close_abandoned_runs(instance, recipe.name)


def _recipes_now(home: Home) -> object:
    """Changes when the definitions would: with a recipe, or with code that it names."""
    try:
        found = current_recipes(home)
        return found.broken, [(each.changed(), Versions(home, each).code) for each in found.recipes]
    except (MolmoAssetsError, OSError) as error:
        return str(error)


def _answers(url: str, query: str | None = None) -> bool:
    with requests.Session() as session, suppress(requests.RequestException):
        session.trust_env = False  # No proxy for our own machine.
        return (session.post(url, json={"query": query}, timeout=300) if query else session.get(url, timeout=2)).ok
    return False


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        process.wait(_SHUTDOWN_S)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
