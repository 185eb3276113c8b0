"""Watches how much a folder holds, and plays a failing disk."""

import os
import resource
import threading
from contextlib import contextmanager, suppress


def bytes_in(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size  # noqa: PTH116
    return total


@contextmanager
def peak_of(folder):
    seen, stop = [0], threading.Event()

    def watch():
        while not stop.wait(0.01):
            seen[0] = max(seen[0], bytes_in(folder))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        stop.set()
        watcher.join()


def decay(path):
    """Changes the last byte, and neither the size nor the time, as a failing disk does."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def file_size_limit(most):
    """For `preexec_fn`: longer writes then fail as on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
