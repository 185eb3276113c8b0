"""What runs on a node of the cluster.

A Ray worker only watches: the task runs in a local worker of its own. Ray cannot tell a decoder's
crash from a lost machine, nor a hang from a wait in its queue, and here both are plain to see.
"""

import os
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import molmo_assets
from molmo_assets.compute.executor import TaskFailure
from molmo_assets.compute.local import LocalExecutor

_RAY_RETRIES = 5
_executors: dict[str | None, LocalExecutor] = {}


@dataclass(frozen=True)
class Needs:
    """What a node must see. Every task looks, since a missing file would else be held against an episode."""

    home: Path
    marker: Path
    source_entry: Path | None

    def call(self, order: bytes | None = None, timeout_s: float | None = None) -> tuple[Any, ...]:
        """The arguments of `remote_entry`, in types that a node can read without this package."""
        return molmo_assets.__version__, (self.home, self.marker, self.source_entry), order, timeout_s

    def problem(self) -> str | None:
        remedy = "Mount it on every node, at the same path, for the user that runs Ray."
        if not os.access(self.marker, os.R_OK):
            return f"cannot see the home, {self.home}. {remedy}"
        if not os.access(self.marker.parent, os.W_OK):
            return f"cannot write to the home, {self.home}. {remedy}"
        if self.source_entry and not os.access(self.source_entry, os.R_OK):
            return f"cannot see the source folder, {self.source_entry.parent}. {remedy}"
        return None


@cache
def remote_entry() -> Any:
    """Its result is a sentence if the node is unfit, else the order's outcome, or None for no order."""
    import ray

    # Nested, so that Ray sends the code itself, and it runs where this package is missing.
    def molmo_assets_task(version: str, needs: Any, order: bytes | None, timeout_s: float | None) -> Any:
        from importlib import import_module

        node = f"The Ray node {socket.gethostname()}"
        remedy = f"Install molmo-assets {version} on every node, in the environment that runs `ray start`."
        try:
            if (found := import_module("molmo_assets").__version__) != version:
                return f"{node} has molmo-assets {found}. {remedy}"
            here = import_module("molmo_assets.compute.node")
        except (ImportError, AttributeError) as error:
            return f"{node} cannot import molmo_assets ({error}). {remedy}"
        if problem := here.Needs(*needs).problem():
            return f"{node} {problem}"
        return order and here.watch(order, timeout_s)

    # Without max_calls, Ray ends a worker after each task that used a GPU, and with it any loaded model.
    return ray.remote(max_retries=_RAY_RETRIES, max_calls=0)(molmo_assets_task)


def watch(order: bytes, timeout_s: float | None) -> bytes | TaskFailure:
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")  # Ray sets it for each task, but CUDA reads it once.
    if gpus not in _executors:
        while _executors:
            _executors.popitem()[1].close()
        _executors[gpus] = LocalExecutor(1)
    (outcome,) = _executors[gpus].outcomes([order], timeout_s)
    return outcome
