"""Unpacked packages on a local disk, shared by all loaders on the machine. The least recently used go first."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.io.locks import FileLock

_WAIT_S = 0.05
_LOCK_DIGITS = 3
"""Packages share 4,096 locks, whose files then need never be removed."""
_LAYOUT = "packages-1"
_ENTRY = re.compile(r"(?P<key>[0-9a-f]{24})-(?P<bytes>\d+)")
"""Its name reserves its room, from before its download."""


def usual_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "molmo-assets"


@dataclass(frozen=True)
class PackageCache:
    cache_dir: Path
    limit: int

    @property
    def _folder(self) -> Path:
        return self.cache_dir / _LAYOUT

    @contextmanager
    def holding(self, key: str, size: int, unpack: Callable[[Path], None]) -> Iterator[Path]:
        """`key` is a fingerprint of the package's content. Nobody evicts it during the block."""
        entry = self._folder / f"{key}-{size}"
        with explaining_os_errors(self._folder), self._lock(key):
            if not (entry / "whole").is_dir():
                while not self._reserve(entry, key, size):
                    time.sleep(_WAIT_S)
                shutil.rmtree(entry / "partial", ignore_errors=True)
                (entry / "partial").mkdir()
                unpack(entry / "partial")
                (entry / "partial").rename(entry / "whole")
            os.utime(entry)
            yield entry / "whole"

    def whole_keys(self) -> set[str]:
        return {whole.parent.name.partition("-")[0] for whole in self._folder.glob("*/whole")}

    def _reserve(self, own: Path, key: str, size: int) -> bool:
        """False while packages that are in use fill the room. One that is larger than the limit gets it all."""
        with self._lock("all"):
            named = ((path, _ENTRY.fullmatch(path.name)) for path in self._folder.iterdir() if path != own)
            others = {path: name for path, name in named if name}
            excess = min(size, self.limit) + sum(int(name["bytes"]) for name in others.values()) - self.limit
            for path in sorted(others, key=lambda path: path.stat().st_mtime_ns) if excess > 0 else ():
                other, is_ours = others[path], others[path]["key"][:_LOCK_DIGITS] == key[:_LOCK_DIGITS]
                with suppress(Timeout), nullcontext() if is_ours else self._lock(other["key"]).acquire(timeout=0):
                    with suppress(FileNotFoundError):  # First, so that a kill leaves no half as a whole.
                        (path / "whole").rename(path / "partial")
                    shutil.rmtree(path)
                    excess -= int(other["bytes"])
                if excess <= 0:
                    break
            if excess <= 0:
                own.mkdir(exist_ok=True)
            return excess <= 0

    def _lock(self, key: str) -> FileLock:
        (folder := self._folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(folder / key[:_LOCK_DIGITS])
