"""Hears when NVDEC conceals damage. PyNvVideoCodec tells of that only with C's printf."""

import ctypes
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_COMPLAINT = b"Decode Error"


class Listener:
    """glibc's `stdout` is a variable, which we point at a file during each call. Python's own output never uses it."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        self._stdout = ctypes.c_void_p.in_dll(libc, "stdout")
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        self._ours = libc.fdopen(self._descriptor, b"a")
        libc.setbuf(ctypes.c_void_p(self._ours), None)
        self._usual = self._stdout.value
        self._lock = threading.Lock()
        self._calls = self._passed_on = 0

    def call(self, function: Callable[[], _T]) -> tuple[_T, bool]:
        """Also whether there was a complaint meanwhile, which may be about another thread's clip."""
        with self._lock:
            self._calls += 1
            self._stdout.value = self._ours
            start = self._written()
        try:
            result = function()
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._stdout.value = self._usual
                end = self._written()
                if end > self._passed_on:
                    sys.stderr.write(self._read(self._passed_on, end).decode(errors="replace"))
                    self._passed_on = end
        return result, end > start and _COMPLAINT in self._read(start, end)

    def _written(self) -> int:
        return os.fstat(self._descriptor).st_size

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)
