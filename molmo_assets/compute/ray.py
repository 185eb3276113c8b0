"""Tasks on the workers of a Ray cluster, with the same meaning as on local ones."""

import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from molmo_assets.compute.cluster import Cluster, Request, request_for
from molmo_assets.compute.connection import connect
from molmo_assets.compute.executor import RESULTS_HELD_PER_WORKER, Result, Task, TaskFailure
from molmo_assets.compute.node import Needs, remote_entry
from molmo_assets.compute.worker import result_of
from molmo_assets.core.errors import FatalError
from molmo_assets.core.stopping import raise_if_stopped
from molmo_assets.io.home import Home
from molmo_assets.recipe.settings import Recipe
from molmo_assets.video.choice import choose_decoder

_log = logging.getLogger("molmo_assets")
_IN_FLIGHT_PER_SLOT = 2  # One running and one queued, so that no worker waits for this process.
_POLL_S = 1.0
_CANCEL_S = 5.0
_open_flights: set["_Flight"] = set()


@dataclass(frozen=True)
class RayExecutor:
    cluster: Cluster
    request: Request
    workers: int | None = None
    """The most tasks that this process has in flight, though each map may have one. None fills the cluster."""
    grace_s: float = 300.0
    """How long to wait for a new node, once the last that can meet the request is lost."""

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, timeout_s: float | None = None
    ) -> Iterator[Result | TaskFailure]:
        waiting, following = enumerate(tasks), 0
        with self.cluster.needs() as needs, closing(_Flight(self, needs, timeout_s)) as flight:
            while True:
                raise_if_stopped()
                while flight.has_room() and (numbered := next(waiting, None)):
                    flight.send(_Sent(numbered[0], pickle.dumps((function, numbered[1]))))
                if following in flight.outcomes:
                    outcome = flight.outcomes.pop(following)
                    yield outcome if isinstance(outcome, TaskFailure) else result_of(outcome)
                    following += 1
                elif flight.running:
                    flight.collect()
                else:
                    return


@dataclass(frozen=True)
class _Sent:
    position: int
    order: bytes
    is_resent: bool = False


class _Flight:
    """The tasks of one map that are on the cluster."""

    def __init__(self, executor: RayExecutor, needs: Needs, timeout_s: float | None) -> None:
        self.running: dict[Future[Any], tuple[Any, _Sent]] = {}
        """Each with Ray's reference. Ray's own `wait` and `get` would turn Dagster's Ctrl-C into a SystemError."""
        self.outcomes: dict[int, bytes | TaskFailure] = {}
        self._executor, self._needs, self._timeout_s = executor, needs, timeout_s
        self._ray = connect(executor.cluster.address)
        self._entry = remote_entry().options(num_cpus=executor.request.cpus, num_gpus=executor.request.gpus)
        self._slots = executor.cluster.slots(executor.request)
        self._counted_at = time.monotonic()
        self._empty_since: float | None = None
        _open_flights.add(self)

    def has_room(self) -> bool:
        most = self._executor.workers or _IN_FLIGHT_PER_SLOT * self._slots
        flights = list(_open_flights) if self._executor.workers and self.running else [self]
        running = sum(len(each.running) for each in flights)
        return running < most and len(self.outcomes) < RESULTS_HELD_PER_WORKER * min(most, self._slots)

    def send(self, sent: _Sent) -> None:
        reference = self._entry.remote(*self._needs.call(sent.order, self._timeout_s))
        self.running[reference.future()] = reference, sent

    def collect(self) -> None:
        if time.monotonic() - self._counted_at > _POLL_S:
            self._count_slots()
        for future in wait(self.running, _POLL_S, FIRST_COMPLETED).done:
            (_, sent), outcome = self.running.pop(future), self._outcome_of(future)
            if isinstance(outcome, TaskFailure) and outcome.killed and not sent.is_resent:
                self.send(replace(sent, is_resent=True))  # A node that is shutting down can take both tries.
            else:
                self.outcomes[sent.position] = outcome

    def close(self) -> None:
        """Waits for the tasks to end, since the caller may next remove the folders that they write to."""
        _open_flights.discard(self)
        if self.running and self._ray.is_initialized():
            for reference, _ in self.running.values():
                self._ray.cancel(reference, force=True)
            wait(self.running, _CANCEL_S)

    def _outcome_of(self, future: Future[Any]) -> bytes | TaskFailure:
        try:
            outcome: bytes | TaskFailure | str = future.result()
        except self._ray.exceptions.RayTaskError as error:
            raise FatalError(f"A Ray node cannot start a worker: {error.cause!r}. Check that node.") from None
        except self._ray.exceptions.RayError as error:
            # Ray has retried it already. Whatever was lost, it was not the task's doing.
            return TaskFailure(False, f"Ray reports {type(error).__name__}", killed=True)
        if isinstance(outcome, str):
            raise FatalError(outcome)
        return outcome

    def _count_slots(self) -> None:
        try:
            self._slots = self._executor.cluster.slots(self._executor.request)
        except FatalError:
            if self._empty_since is None:
                self._empty_since = time.monotonic()
                _log.warning("Waiting up to %.0f s: no Ray node is left for this work.", self._executor.grace_s)
            if time.monotonic() - self._empty_since >= self._executor.grace_s:
                raise
        else:
            self._empty_since = None
        self._counted_at = time.monotonic()


def decoder_on_cluster(home: Home, recipe: Recipe) -> str:
    """Tries the recipe's decoder in a task like those that will use it, and says what came of that."""
    executor = RayExecutor(Cluster.of(home, recipe), request_for(recipe, "validate"))
    (choice,) = executor.map(choose_decoder, [recipe.compute.decoder])
    if isinstance(choice, TaskFailure):
        raise FatalError(f"A Ray worker was lost while it tried the decoder ({choice.cause}). See `ray status`.")
    return f"{choice.why} That is on a worker of the cluster."
