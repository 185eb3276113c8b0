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
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import wait

from typing_extensions import Self

from molmo_assets.compute.executor import RESULTS_HELD_PER_WORKER, Result, Task, TaskFailure
from molmo_assets.compute.limits import usable_workers
from molmo_assets.compute.worker import CALL_OFF, result_of
from molmo_assets.core.stopping import raise_if_stopped

_TRIES = 2  # A worker can also be killed through no fault of its task.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_POLL_S = 0.25
_TIDYING_S = 2
_thread, _ranks = threading.local(), count()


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

    def call_off(self) -> int:
        """Ends it in mid-task, with a moment to remove what it has half written."""
        self._process.send_signal(CALL_OFF)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TIDYING_S)
        finally:
            self.end()
        return -signal.SIGKILL


def _lost_to(status: int) -> TaskFailure:
    cause = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return TaskFailure(False, cause, killed=-status in _FROM_OUTSIDE)


def _rank() -> int:
    if not hasattr(_thread, "rank"):
        _thread.rank = next(_ranks)
    return int(_thread.rank)


class LocalExecutor:
    """Starts workers as they are needed, and keeps them until `close`.

    Nested maps and those of other threads share the workers, so that no more than `workers` tasks ever run. The thread
    that came first is served first: its shard then ends early, and makes room for the next download.
    """

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or usable_workers()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, _Attempt] = {}
        self._queueing: set[int] = set()
        """The ranks of the threads that have a task to start."""
        self._changed = threading.Condition()
        self._is_watched = False
        """Whether a thread is waiting on the workers. The others then wait on `_changed`."""
        self._bell, self._bell_pull = Pipe(duplex=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Ctrl-C between two results leaves a map unfinished, and its workers busy.
        with self._changed:
            while self._busy:
                worker, attempt = self._busy.popitem()
                attempt.outcomes[attempt.position] = _lost_to(worker.call_off())
            while self._idle:
                self._idle.pop().end()
            self._announce()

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
        is_exhausted = is_abandoned = False
        try:
            while not is_exhausted or following < started:
                with self._changed:
                    self._queue(not is_exhausted and len(outcomes) < RESULTS_HELD_PER_WORKER * self.workers)
                    while not (has_room := self._has_room()) and following not in outcomes:
                        self._collect()
                    self._queue(has_room)
                if not has_room:
                    yield outcomes.pop(following)
                    following += 1
                elif (order := next(waiting, None)) is None:
                    is_exhausted = True
                else:
                    with self._changed:
                        self._queue(True)  # The task may have come from another map.
                        while not self._has_room():
                            self._collect()
                        self._start(_Attempt(order, timeout_s or math.inf, outcomes, started))
                        self._announce()
                    started += 1
        except GeneratorExit:  # The garbage collector may do this on a thread that is queueing for another map.
            is_abandoned = True
            raise
        finally:
            with self._changed:
                for worker in [worker for worker, attempt in self._busy.items() if attempt.outcomes is outcomes]:
                    del self._busy[worker]
                    worker.call_off()
                if not is_abandoned:
                    self._queueing.discard(_rank())
                self._announce()

    def _queue(self, has_task: bool) -> None:
        if has_task:
            self._queueing.add(_rank())
        elif _rank() in self._queueing:
            self._queueing.remove(_rank())
            self._announce()

    def _has_room(self) -> bool:
        raise_if_stopped()
        return len(self._busy) < self.workers and _rank() == min(self._queueing, default=None)

    def _announce(self) -> None:
        self._changed.notify_all()
        if self._is_watched and not self._bell.poll():
            self._bell_pull.send_bytes(b"")

    def _start(self, attempt: _Attempt) -> None:
        worker = self._idle.pop() if self._idle and attempt.number == 1 else _Worker()
        self._busy[worker] = replace(attempt, deadline=time.monotonic() + attempt.timeout_s)
        try:
            worker.connection.send_bytes(attempt.order)
        except ConnectionError:
            return  # It died while idle, which the next wait reports.

    def _collect(self) -> None:
        """Waits until a task of any map ends or is overdue, or another thread has changed something."""
        if self._is_watched:
            self._changed.wait(_POLL_S)
            return
        descriptors = [worker.connection.fileno() for worker in self._busy]  # Another thread may close one meanwhile.
        try:
            self._is_watched = True
            self._changed.release()
            wait([self._bell, *descriptors], _POLL_S)
        finally:
            self._changed.acquire()
            self._is_watched = False
            self._changed.notify_all()
        while self._bell.poll():
            self._bell.recv_bytes()
        ready = wait([worker.connection for worker in self._busy], 0)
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
