"""A recipe's Ray cluster: what its tasks ask for, and whether the nodes can give it."""

import re
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from molmo_assets.compute.connection import connect
from molmo_assets.compute.node import Needs, remote_entry
from molmo_assets.core.errors import FatalError, UsageError, explaining_os_errors
from molmo_assets.io.files import temporary_name
from molmo_assets.io.home import Home
from molmo_assets.recipe.settings import Compute, Recipe
from molmo_assets.video.choice import GPU_DECODERS

Work = Literal["files", "validate", "convert"]
"""`files` needs no GPU: downloading, writing masks and verifying."""

_NVDEC_SHARE = 1 / 8  # About as many tasks as a large card has decoders.
_LATENTS_SHARE = 1.0  # Each worker loads its own models.
_PROBE_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Request:
    """What one task holds while it runs."""

    cpus: float = 1.0
    gpus: float = 0.0

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus:g} GPU"


def request_for(recipe: Recipe, work: Work) -> Request:
    compute = recipe.compute
    share = _NVDEC_SHARE if compute.decoder in GPU_DECODERS else 0.0
    if work == "convert" and any(export.latents for export in recipe.exports):
        share = _LATENTS_SHARE
    # A share that was given is for all decoding, unless it is clear that only the latents need it.
    if compute.gpus is not None and (share or work == "convert" or not any(e.latents for e in recipe.exports)):
        share = compute.gpus
    return Request(compute.cpus, 0.0 if work == "files" else share)


def compute_problems(compute: Compute) -> list[str]:
    """What is wrong with the keys themselves. Nothing is contacted."""
    if compute.executor == "local":
        unused = [key for key in ("address", "cpus", "gpus") if key in compute.changed()]
        return [f"compute.{key}: only a cluster uses it. Add `executor: ray`, or remove the key." for key in unused]
    # Ray takes other forms to mean that it should look for a cluster, or start one.
    match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", compute.address or "")
    if not match or int(match[1]) > 65535:
        return ["compute.address: write the HOST:PORT that `ray start --head` prints, as in 10.0.0.5:6379."]
    return []


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float

    def slots(self, request: Request) -> int:
        """How many tasks it can run at once. No task spans two GPUs."""
        by_cpu = int(round(self.cpus / request.cpus, 6))
        return min(by_cpu, int(self.gpus) * int(round(1 / request.gpus, 6))) if request.gpus else by_cpu


@dataclass(frozen=True)
class Cluster:
    address: str
    home: Home
    source: Path | None = None
    """A folder that workers read in place."""

    @classmethod
    def of(cls, home: Home, recipe: Recipe) -> "Cluster":
        for problem in compute_problems(recipe.compute):
            raise UsageError(f"{recipe.label}: {problem}")
        return cls(recipe.compute.address or "", home, recipe.source.folder)

    def nodes(self) -> list[Node]:
        alive = [node for node in connect(self.address).nodes() if node["Alive"]]
        return [Node(node["NodeID"], *(node["Resources"].get(kind, 0) for kind in ("CPU", "GPU"))) for node in alive]

    def slots(self, request: Request) -> int:
        """Ray itself would let a request that no node can meet wait for ever."""
        nodes = self.nodes()
        if slots := sum(node.slots(request) for node in nodes):
            return slots
        sizes = "; ".join(sorted({str(Request(node.cpus, node.gpus)) for node in nodes}))
        raise FatalError(
            f"No node of the Ray cluster at {self.address} can give a task {request}. Its nodes have: {sizes}. "
            "Start a node that can, or lower compute.cpus or compute.gpus."
        )

    @contextmanager
    def needs(self) -> Iterator[Needs]:
        """A new file shows that a node sees this very home, and not a copy or an empty mount point."""
        with explaining_os_errors(self.home.root):
            marker = temporary_name(self.home.state / "cluster")
            entry = next(filter(Path.exists, self.source.glob("[!.]*")), None) if self.source else None
            marker.touch()
        try:
            yield Needs(self.home.root, marker, entry)
        finally:
            marker.unlink(missing_ok=True)

    def check(self, *requests: Request) -> list[Node]:
        """Tries each node that could be given a task, and returns those."""
        for request in requests:
            self.slots(request)
        ray, entry = connect(self.address), remote_entry()
        nodes = [node for node in self.nodes() if any(map(node.slots, requests))]
        with self.needs() as needs:
            # A probe asks for no CPU, so that it does not queue behind another run's work.
            probes = [entry.options(num_cpus=0, scheduling_strategy=_on(node)).remote(*needs.call()) for node in nodes]
            answered, _ = wait([probe.future() for probe in probes], _PROBE_TIMEOUT_S)
            problems = []
            for probe in answered:
                try:
                    problems.append(probe.result())
                except ray.exceptions.RayError:
                    continue  # The node was lost just now. Every task checks its own node again.
        if not problems:
            raise FatalError(f"No node of the Ray cluster at {self.address} ran a test task. See `ray status`.")
        for problem in filter(None, problems):
            raise FatalError(problem)
        return nodes


def _on(node: Node) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def check_cluster(home: Home, recipe: Recipe) -> list[Node]:
    return Cluster.of(home, recipe).check(request_for(recipe, "convert"), request_for(recipe, "files"))
