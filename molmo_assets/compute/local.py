"""Worker processes on this machine, any of which may crash or hang at the cost of one task.

The standard pools cannot end one stuck worker, and they re-import the caller's main module.
Workers are started afresh and never forked, because h5py and decord are not safe across fork.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from molmo_assets.compute.executor import Lost, Result, Task

_TRIES = 2  # A worker can also be killed through no fault of its task.
_RESULTS_HELD_PER_WORKER = 32
_BYTES_PER_WORKER = 600 << 20
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def usable_workers(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """As many as the cores and the memory that this process may really use allow."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    quota = _numbers_in(cgroup / "cpu.max") or _numbers_in(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    memory = min([memory, *_numbers_in(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")])
    return max(1, int(min(cores, memory // _BYTES_PER_WORKER)))


def _numbers_in(*paths: Path) -> list[int]:
    return [int(word) for path in paths if path.is_file() for word in path.read_text().split() if word.isdigit()]


@dataclass
class _Attempt:
    position: int
    task: Any
    number: int
    deadline: float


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


def _lost_to(status: int) -> Lost:
    cause = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return Lost(False, cause, killed=-status in (signal.SIGKILL, signal.SIGTERM))


class LocalExecutor:
    """Starts workers as they are needed, and keeps them until `close`. Maps may be nested."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or usable_workers()
        self._idle: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, timeout_s: float | None = None
    ) -> Iterator[Result | Lost]:
        waiting = enumerate(tasks)
        busy: dict[_Worker, _Attempt] = {}
        results: dict[int, Result | Lost] = {}
        following = 0

        def start(position: int, task: Task, number: int) -> None:
            worker = self._idle.pop() if self._idle and number == 1 else _Worker()
            busy[worker] = _Attempt(position, task, number, time.monotonic() + (timeout_s or math.inf))
            try:
                worker.connection.send((function, task))
            except ConnectionError:
                return  # It died while idle, which the next wait reports.

        def lose(worker: _Worker, hung: bool) -> None:
            attempt, status = busy.pop(worker), worker.end()
            if attempt.number < _TRIES:
                start(attempt.position, attempt.task, attempt.number + 1)
            else:
                results[attempt.position] = Lost(True, f"no result in {timeout_s:g} s") if hung else _lost_to(status)

        def collect(worker: _Worker) -> None:
            try:
                succeeded, value = worker.connection.recv()
            except (EOFError, ConnectionError):
                return lose(worker, hung=False)
            position = busy.pop(worker).position
            self._idle.append(worker)
            if not succeeded:
                raise value
            results[position] = value

        try:
            while True:
                while len(busy) < self.workers and len(results) < _RESULTS_HELD_PER_WORKER * self.workers:
                    if (numbered := next(waiting, None)) is None:
                        break
                    start(*numbered, 1)
                if following in results:
                    yield results.pop(following)
                    following += 1
                    continue
                if not busy:
                    return
                patience_s = min(attempt.deadline for attempt in busy.values()) - time.monotonic()
                ready = wait([worker.connection for worker in busy], min(max(patience_s, 0), 60))
                for worker, attempt in list(busy.items()):
                    if worker.connection in ready:
                        collect(worker)
                    elif attempt.deadline <= time.monotonic():
                        lose(worker, hung=True)
        finally:
            for worker in busy:
                worker.end()
