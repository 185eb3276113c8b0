"""Locks between processes, and what to say where a file system has none."""

import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from molmo_assets.core.errors import MolmoAssetsError, explain_os_error

_ENOTSUPP = 524  # The kernel's own code, which Cray's DVS and some NFS clients let out.
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, _ENOTSUPP}
_SIGNING_S = 1.0


class FileLock(filelock.FileLock):
    """Every lock of ours is one of these."""

    def acquire(self, *arguments: Any, **options: Any) -> Any:
        path = Path(self.lock_file)
        if _blocks_for_ever(path):
            raise _no_locks(path)
        with _explaining(path):
            return super().acquire(*arguments, **options)


@contextmanager
def holding_all(locks: Sequence[FileLock]) -> Iterator[None]:
    """Holds none while it waits for one, whose holder may in turn need another of them to be free."""
    while True:
        with ExitStack() as held:
            try:
                for lock in locks:
                    held.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                pass
            else:
                yield
                return
        with lock:
            pass


def require_record_locks(folder: Path) -> None:
    """SQLite needs these, and without them reports only a locked database or an I/O error."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file, _explaining(folder):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _blocks_for_ever(path: Path) -> bool:
    """On ENOSYS, filelock takes the file's existence for the lock. Nobody removes the empty one that flock has left."""
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        if error.errno == errno.ENOSYS and error.filename is None and not before.st_size:
            time.sleep(_SIGNING_S)  # A living holder is about to write its name there.
            with suppress(OSError):
                return not (now := path.stat()).st_size and now.st_mtime_ns == before.st_mtime_ns
    return False


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError:  # What older releases of filelock make of ENOSYS.
        raise _no_locks(path) from None
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise _no_locks(path) from None
        raise


def _no_locks(path: Path) -> MolmoAssetsError:
    return explain_os_error(OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)), path)
