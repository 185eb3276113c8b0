"""Each measurement runs in a process of its own, so that CPU time and peak memory are its alone."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

Figures = Iterator[tuple[str, str, float]]
"""What was measured, its target, and the figure."""

_LIBRARIES = ("av", "decord", "huggingface_hub.utils", "pandas", "PIL.Image", "pyarrow.parquet", "requests")


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mb: float
    """Of the largest single process."""
    count: int = 0


def command(*arguments: object, status: int = 0) -> Cost:
    """A whole `molmo-assets` command, with its start-up and its workers."""
    return _in_child({"command": [sys.executable, "-m", "molmo_assets", *map(str, arguments)], "status": status})


def call(function: str, *arguments: object, **options: object) -> Cost:
    """`module:function`, after the libraries are imported. An iterator that it returns is run to its end."""
    return _in_child({"function": function, "arguments": arguments, "options": options})


def _in_child(order: dict[str, Any]) -> Cost:
    text = json.dumps(order, default=lambda path: {"path": str(path)})
    done = subprocess.run([sys.executable, "-m", __name__, text], stdout=subprocess.PIPE, check=True)
    return Cost(**json.loads(done.stdout.splitlines()[-1]))


def _cpu_s() -> float:
    return sum(os.times()[:4])


def _own_peak_kb() -> int:
    # Not ru_maxrss, which a new process inherits from the one that started it.
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)


def _main(order: dict[str, Any]) -> None:
    function, count = None, 0
    if "function" in order:
        module, _, name = order["function"].partition(":")
        function = getattr(import_module(module), name)
        for library in _LIBRARIES:
            import_module(library)
    cpu, wall = _cpu_s(), time.perf_counter()
    if function:
        result = function(*order["arguments"], **order["options"])
        count = sum(1 for _ in result) if isinstance(result, Iterator) else 0
    else:
        done = subprocess.run(order["command"], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if done.returncode != order["status"]:
            sys.exit(done.stderr)
    peak_kb = max(_own_peak_kb(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    print(json.dumps(vars(Cost(_cpu_s() - cpu, time.perf_counter() - wall, peak_kb / 1024, count))))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1], object_hook=lambda fields: Path(fields["path"]) if "path" in fields else fields))
