"""When to ask the hub again, and how long to wait before asking at all."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from molmo_assets.errors import FatalError, MolmoAssetsError

_T = TypeVar("_T")


class Transient(Exception):
    """A fault that may pass. The text completes "gave up after 6 tries: ..."."""

    def __init__(self, cause: str, *, wait_s: float | None = None, stops_run: bool = False) -> None:
        super().__init__(cause)
        self.wait_s = wait_s
        self.stops_run = stops_run


@dataclass(frozen=True)
class Patience:
    tries: int = 6
    first_wait_s: float = 0.25
    longest_wait_s: float = 330.0
    """The hub's limits reset every five minutes, so a longer wait is not worth keeping a run for."""
    stall_s: float = 30.0

    def wait_or_give_up(self, failures: int, fault: Transient, what: str) -> None:
        wait_s = self.first_wait_s * 2 ** (failures - 1) if fault.wait_s is None else fault.wait_s
        if failures >= self.tries or wait_s > self.longest_wait_s:
            kind = FatalError if fault.stops_run else MolmoAssetsError
            tries = "1 try" if failures == 1 else f"{failures} tries"
            raise kind(f"{what}: gave up after {tries}: {fault}. Run again later; finished work is kept.")
        time.sleep(wait_s)

    def keep_trying(self, attempt: Callable[[], _T], what: str) -> _T:
        failures = 0
        while True:
            try:
                return attempt()
            except Transient as fault:
                failures += 1
                self.wait_or_give_up(failures, fault, what)


def requested_wait_s(headers: Mapping[str, str]) -> float | None:
    """How long the hub asks us to stay away, if our share of requests is used up."""
    if limit := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return float(limit[1])
    after = headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else None


class RequestBudget:
    """Keeps the threads of this process under a number of requests in any window of time."""

    def __init__(self, requests: int, window_s: float = 300.0) -> None:
        self._sent: deque[float] = deque(maxlen=requests)
        self._window_s = window_s
        self._closed_until = 0.0
        self._lock = threading.Lock()

    def spend(self) -> None:
        with self._lock:
            is_full = len(self._sent) == self._sent.maxlen
            free_at = max(self._closed_until, self._sent[0] + self._window_s if is_full else 0.0)
            time.sleep(max(0.0, free_at - time.monotonic()))
            self._sent.append(time.monotonic())

    def pause(self, seconds: float) -> None:
        """Follows the hub's own count, which also sees other processes and machines."""
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)
