"""Spreads processes over the visible GPUs, and tells a GPU's faults from a video's."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

from filelock import Timeout

from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.io.locks import FileLock
from molmo_assets.video.pyav import PyAVDecoder
from molmo_assets.video.types import Clip


class GpuFault(MolmoAssetsError):
    """It says nothing about the data, and so never becomes a verdict."""

    def __init__(self, clip_label: str, cause: str) -> None:
        super().__init__(clip_label, cause)
        self.clip_label, self.cause = clip_label, cause

    def __str__(self) -> str:
        return (
            f"{self.clip_label} decodes on the CPU, but not on the GPU ({self.cause}). "
            "If GPU memory is short, use fewer workers; otherwise use the decoder pyav."
        )


@contextmanager
def judged_on_cpu(clip: Clip) -> Iterator[None]:
    """Only the CPU may call a video damaged. If it does not, the GPU is at fault."""
    try:
        yield
    except GpuFault:
        PyAVDecoder().scan(clip, every_frame=True)
        raise


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).strip().rstrip(".")


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves."""
    found = ctypes.c_int(0)
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(found))
    return found.value


def own_gpu() -> int:
    """A process keeps to one GPU, since it pays for a CUDA context on each that it touches."""
    gpus = count_gpus()
    return _seat(os.getpid())[0] % gpus if gpus > 1 else 0


@cache
def _seat(pid: int) -> tuple[int, FileLock | None]:
    """The lowest number that no living process of this user holds. The lock ends with the process."""
    numbers = count()
    while True:
        number = next(numbers)
        lock = FileLock(Path(tempfile.gettempdir(), f"molmo-assets-gpu-{os.getuid()}-{number}"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        except FatalError:  # Without locks, process ids spread the work well enough.
            return pid, None
        return number, lock
