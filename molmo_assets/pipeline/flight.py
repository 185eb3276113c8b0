"""Several shards at once, each on a thread. They take turns to download: one converts while the next arrives."""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from molmo_assets.compute.limits import usable_workers
from molmo_assets.core.progress import Progress
from molmo_assets.core.stopping import Stop, stop_waiting_on
from molmo_assets.recipe.settings import Recipe

_T = TypeVar("_T")
_ON_ONE_MACHINE, _ON_A_CLUSTER, _MOST = 3, 8, 32
_HANDED_OVER_AT = 0.8
_STOPPING_S = 10.0
_thread = threading.local()


def shards_at_once(recipe: Recipe) -> int:
    compute = recipe.compute
    if compute.shards:
        return compute.shards
    if not recipe.select.has_picks:
        return _ON_A_CLUSTER if compute.executor == "ray" else _ON_ONE_MACHINE
    # A shard may then hold one episode, which keeps one worker busy.
    return _MOST if compute.executor == "ray" else min(_MOST, (compute.workers or usable_workers()) + 2)


def _claims_too_much(recipe: Recipe) -> bool:
    """Until a download ends it counts with all its cameras, and so takes room from a second one."""
    return bool(recipe.disk_budget and recipe.cameras)


def downloads_at_once(recipe: Recipe) -> float:
    """One machine's link is filled by one whole shard. Two at once would only both arrive late."""
    if _claims_too_much(recipe):
        return 1
    if recipe.select.has_picks or recipe.source.folder:
        return math.inf
    return recipe.compute.downloads if recipe.compute.executor == "ray" else 1


def end_download_turn() -> None:
    """This thread's shard is on disk, so the next may start."""
    getattr(_thread, "end_turn", lambda: None)()


class HandingOver(Progress):
    """Ends the turn as a download nears its end, so that the link does not idle while the next shard gets ready."""

    def __init__(self, progress: Progress, total: int, recipe: Recipe) -> None:
        self._progress, self._left = progress, math.inf if _claims_too_much(recipe) else _HANDED_OVER_AT * total
        self._end_turn: Callable[[], None] | None = getattr(_thread, "end_turn", None)

    def advance(self, amount: int = 1) -> None:
        self._progress.advance(amount)
        self._left -= amount
        if self._left < 0 and (end_turn := self._end_turn):
            self._end_turn = None
            end_turn()

    def say(self, sentence: str) -> None:
        self._progress.say(sentence)


class Flight(Generic[_T]):
    """Leaving the block stops what is still running. Without `is_threaded`, work is done as it is started."""

    def __init__(self, most_downloading: float, *, is_threaded: bool) -> None:
        self._most_downloading, self._is_threaded = most_downloading, is_threaded
        self._running: dict[str, threading.Thread | None] = {}
        self._downloading: set[str] = set()
        self._news: queue.SimpleQueue[tuple[str, list[_T] | BaseException]] = queue.SimpleQueue()
        self._stop = Stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        deadline = time.monotonic() + _STOPPING_S  # One may be waiting for another process's lock.
        for thread in self._running.values():
            if thread and thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))

    def __len__(self) -> int:
        return len(self._running)

    def has_room(self, most: int) -> bool:
        return len(self._running) < most and len(self._downloading) < self._most_downloading

    def start(self, key: str, work: Callable[[], _T], *, downloads: bool) -> None:
        if not self._is_threaded:
            self._running[key] = None
            return self._news.put((key, [work()]))
        self._downloading.update([key] * downloads)
        self._running[key] = thread = threading.Thread(target=self._carry, args=(key, work), name=key, daemon=True)
        thread.start()

    def wait(self) -> list[tuple[str, _T]]:
        """Until a piece of work ends, which it returns, or a download. An exception of the work is raised here."""
        key, results = self._news.get()
        self._downloading.discard(key)
        if isinstance(results, BaseException):
            raise results
        if results:
            del self._running[key]
        return [(key, result) for result in results]

    def _carry(self, key: str, work: Callable[[], _T]) -> None:
        stop_waiting_on(self._stop)
        _thread.end_turn = lambda: self._news.put((key, []))
        try:
            self._news.put((key, [work()]))
        except BaseException as error:
            self._news.put((key, error))
