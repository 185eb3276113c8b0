"""When to ask the hub again, and how long to wait before asking at all."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.core.stopping import sleep
from molmo_assets.core.stopping import stop_waiting_on as stop_waiting_on
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.locks import FileLock

_T = TypeVar("_T")
_log = logging.getLogger("molmo_assets")
_LONGEST_SILENT_WAIT_S = 5
_LONGEST_BACK_OFF_S = 60


def _wait(seconds: float, why: str) -> None:
    if seconds > _LONGEST_SILENT_WAIT_S:
        _log.warning("Waiting %.0f s: %s.", seconds, why)
    sleep(seconds)


class GaveUp(MolmoAssetsError):
    """A fault that might have passed has not."""


class Transient(Exception):
    """A fault that may pass. The text completes "gave up after 8 tries: ..."."""

    def __init__(self, cause: str, *, wait_s: float | None = None, stops_run: bool = False) -> None:
        super().__init__(cause)
        self.wait_s = wait_s
        self.stops_run = stops_run


@dataclass(frozen=True)
class RetryPolicy:
    tries: int = 8
    """About half a minute of waiting. Faults that would stop the whole run get two minutes."""
    first_wait_s: float = 0.25
    longest_wait_s: float = 330.0
    """The hub's limits reset every five minutes, so a longer wait is not worth keeping a run for."""
    stall_s: float = 30.0

    def wait_or_give_up(self, failures: int, fault: Transient, what: str) -> None:
        back_off_s = min(self.first_wait_s * 2 ** (failures - 1), _LONGEST_BACK_OFF_S)
        wait_s = back_off_s if fault.wait_s is None else fault.wait_s
        if failures >= self.tries + 2 * fault.stops_run or wait_s > self.longest_wait_s:
            kind = FatalError if fault.stops_run else GaveUp
            tries = "1 try" if failures == 1 else f"{failures} tries"
            raise kind(f"{what}: gave up after {tries}: {fault}. Run again later; finished work is kept.")
        _wait(wait_s, str(fault))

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
            _wait(max(0.0, free_at - time.monotonic()), "the hub's rate limit is reached")
            self._sent.append(time.monotonic())

    def pause(self, seconds: float) -> None:
        """Follows the hub's own count, which also sees other processes and machines."""
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)


@dataclass(frozen=True)
class SharedBudget:
    """The same, for all the processes and machines that count their requests in one file."""

    file: Path
    requests: int
    window_s: float = 300.0

    def spend(self) -> None:
        while wait_s := self._try_to_spend():
            _wait(wait_s, "the hub's rate limit is reached")

    def pause(self, seconds: float) -> None:
        with self._lock():
            now = time.time()
            sent, closed_until = self._read(now)
            self._write(now, sent, max(closed_until, now + seconds))

    def _try_to_spend(self) -> float:
        """How long to wait before trying again, or 0 if the request is now counted."""
        with self._lock():
            now = time.time()
            sent, closed_until = self._read(now)
            free_at = max(closed_until, sent[-self.requests] + self.window_s if len(sent) >= self.requests else 0.0)
            self._write(now, sent if free_at > now else [*sent, now], closed_until)
            return max(0.0, free_at - now)

    def _lock(self) -> FileLock:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.file.with_suffix(".lock"))

    def _read(self, now: float) -> tuple[list[float], float]:
        stored = read_document(self.file) or {"at": now, "sent": [], "closed_until": 0.0}
        # A clock that was wrong, perhaps by years, must not close the hub for that long.
        ahead_s = stored["at"] - now if stored["at"] > now + self.window_s else 0.0
        sent = [moment - ahead_s for moment in stored["sent"]]
        return [moment for moment in sent if moment + self.window_s > now], stored["closed_until"] - ahead_s

    def _write(self, now: float, sent: list[float], closed_until: float) -> None:
        write_document(self.file, {"at": now, "sent": sent, "closed_until": closed_until})
