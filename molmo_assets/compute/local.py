"""Worker processes on this machine, any of which may crash or hang at the cost of one task.

The standard pools cannot end one stuck worker, and they re-import the caller's main module.
Workers are started afresh and never forked, because h5py and decord are not safe across fork.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import wait

from typing_extensions import Self

from molmo_assets.compute.executor import RESULTS_HELD_PER_WORKER, Result, Task, TaskFailure
from molmo_assets.compute.limits import usable_workers
from molmo_assets.compute.worker import result_of

_TRIES = 2  # A worker can also be killed through no fault of its task.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class _Attempt:
    order: bytes
    timeout_s: float
    outcomes: dict[int, bytes | TaskFailure]
    """Of the map that the task belongs to, by position."""
    position: int
    number: int = 1
    deadline: float = math.inf


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "molmo_assets.compute.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
            )

    def end(self) -> int:
        self._process.kill()
        self.connection.close()
        return self._process.wait()


def _lost_to(status: int) -> TaskFailure:
    cause = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return TaskFailure(False, cause, killed=-status in _FROM_OUTSIDE)


class LocalExecutor:
    """Starts workers as they are needed, and keeps them until `close`. Use it from one thread at a time.

    Nested maps share the workers, so that no more than `workers` tasks ever run.
    """

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or usable_workers()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, _Attempt] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Ctrl-C between two results leaves a map unfinished, and its workers busy.
        while self._busy:
            worker, attempt = self._busy.popitem()
            attempt.outcomes[attempt.position] = _lost_to(worker.end())
        while self._idle:
            self._idle.pop().end()

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, timeout_s: float | None = None
    ) -> Iterator[Result | TaskFailure]:
        with closing(self.outcomes((pickle.dumps((function, task)) for task in tasks), timeout_s)) as outcomes:
            for outcome in outcomes:
                yield outcome if isinstance(outcome, TaskFailure) else result_of(outcome)

    def outcomes(self, orders: Iterable[bytes], timeout_s: float | None) -> Generator[bytes | TaskFailure, None, None]:
        """`map` without the pickling, for a caller that only passes tasks on."""
        waiting = iter(orders)
        outcomes: dict[int, bytes | TaskFailure] = {}
        started = following = 0
        is_exhausted = False
        try:
            while not is_exhausted or following < started:
                has_room = len(self._busy) < self.workers and len(outcomes) < RESULTS_HELD_PER_WORKER * self.workers
                if has_room and not is_exhausted:
                    if (order := next(waiting, None)) is None:
                        is_exhausted = True
                        continue
                    while len(self._busy) >= self.workers:  # The task may have come from another map.
                        self._collect()
                    self._start(_Attempt(order, timeout_s or math.inf, outcomes, started))
                    started += 1
                elif following in outcomes:
                    yield outcomes.pop(following)
                    following += 1
                else:
                    self._collect()
        finally:
            for worker in [worker for worker, attempt in self._busy.items() if attempt.outcomes is outcomes]:
                del self._busy[worker]
                worker.end()

    def _start(self, attempt: _Attempt) -> None:
        worker = self._idle.pop() if self._idle and attempt.number == 1 else _Worker()
        self._busy[worker] = replace(attempt, deadline=time.monotonic() + attempt.timeout_s)
        try:
            worker.connection.send_bytes(attempt.order)
        except ConnectionError:
            return  # It died while idle, which the next wait reports.

    def _collect(self) -> None:
        """Waits until a task of any map ends, or is overdue."""
        patience_s = min(attempt.deadline for attempt in self._busy.values()) - time.monotonic()
        ready = wait([worker.connection for worker in self._busy], min(max(patience_s, 0), 60))
        now = time.monotonic()
        for worker, attempt in list(self._busy.items()):
            if worker.connection in ready:
                self._receive(worker, attempt)
            elif attempt.deadline <= now:
                self._lose(worker, hung=True)

    def _receive(self, worker: _Worker, attempt: _Attempt) -> None:
        try:
            attempt.outcomes[attempt.position] = worker.connection.recv_bytes()
        except (EOFError, OSError):  # The second is for a worker that died while it was sending.
            return self._lose(worker, hung=False)
        del self._busy[worker]
        self._idle.append(worker)

    def _lose(self, worker: _Worker, *, hung: bool) -> None:
        attempt, status = self._busy.pop(worker), worker.end()
        if attempt.number < _TRIES:
            self._start(replace(attempt, number=attempt.number + 1))
        else:
            lost = TaskFailure(True, f"no result in {attempt.timeout_s:g} s") if hung else _lost_to(status)
            attempt.outcomes[attempt.position] = lost
