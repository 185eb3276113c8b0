"""Ends threads whose work is no longer wanted, since Ctrl-C reaches only the main one."""

import threading
import time
from weakref import WeakSet

_thread = threading.local()
_linking = threading.RLock()


class Stopped(Exception):
    """Ends a thread whose work is no longer wanted."""


class Stop(threading.Event):
    """For the threads that this one starts. It is also set when this thread is stopped."""

    def __init__(self) -> None:
        super().__init__()
        self._following: WeakSet[Stop] = WeakSet()
        if isinstance(own := getattr(_thread, "stop", None), Stop):
            with _linking:
                own._following.add(self)
                if own.is_set():
                    self.set()

    def set(self) -> None:
        with _linking:
            super().set()
            for each in self._following:
                each.set()


def stop_waiting_on(event: threading.Event) -> None:
    """Lets `event` cut this thread's waits short."""
    _thread.stop = event


def is_stopped() -> bool:
    return hasattr(_thread, "stop") and _thread.stop.is_set()


def raise_if_stopped() -> None:
    if is_stopped():
        raise Stopped


def sleep(seconds: float) -> None:
    if not hasattr(_thread, "stop"):
        time.sleep(seconds)
    elif _thread.stop.wait(seconds):
        raise Stopped
