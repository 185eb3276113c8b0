"""How many workers this machine has room for."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_BYTES_PER_WORKER = 600 << 20


def usable_workers(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """As many as the cores and the memory that this process may really use allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for group in _groups(membership):
        unified, cpu = cgroup / group, cgroup / "cpu" / group
        quota = _numbers_in(unified / "cpu.max") or _numbers_in(cpu / "cpu.cfs_quota_us", cpu / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
        limits = unified / "memory.max", unified / "memory.high", cgroup / "memory" / group / "memory.limit_in_bytes"
        memory = min([memory, *_numbers_in(*limits)])
    return max(1, min(cores, memory // _BYTES_PER_WORKER))


def _groups(membership: Path) -> Iterator[PurePosixPath]:
    """A container's limits are at the root. Slurm and systemd set theirs on our own group, or one above it."""
    yield PurePosixPath()
    if not membership.is_file():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not {"", "cpu", "memory"}.isdisjoint(controllers.split(",")):
            group = PurePosixPath(path.lstrip("/"))
            yield from (group, *group.parents)


def _numbers_in(*paths: Path) -> list[int]:
    return [int(word) for path in paths if path.is_file() for word in path.read_text().split() if word.isdigit()]
