"""States and actions: a row for each step, with named dimensions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RELATIVE_KEYS = {"joint_pos_rel", "ee_twist"}
POSE_AXES = ("x", "y", "z", "qw", "qx", "qy", "qz")
AXES = {"ee_pose": POSE_AXES, "ee_twist": ("vx", "vy", "vz", "wx", "wy", "wz")}
_LARGEST = float(np.finfo(np.float32).max)


def fits_float32(values: NDArray[Any]) -> bool:
    """Exports hold float32, in which a larger number would be infinite."""
    return bool((np.abs(values) <= _LARGEST).all())


@dataclass(frozen=True)
class Vectors:
    values: Floats
    """(steps, dimensions)"""
    names: tuple[str, ...]
    """Each is `<move group>_<axis or number>`."""
    is_relative: bool = False
    """Whether a row is a change, which is lost if its step is dropped."""
    filled_rows: int = 0
    """How many rows the source lacked a move group in."""
    warnings: tuple[str, ...] = ()
    """About motion that these numbers do not show."""

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.rpartition("_")[0] or name for name in self.names))


class LazyVectors(Mapping[str, Vectors]):
    """Each is made on first use, so that one which cannot be had costs only those who ask for it."""

    def __init__(self, makers: Mapping[str, Callable[[], Vectors]]) -> None:
        self._makers = {name: cache(make) for name, make in makers.items()}

    def __getitem__(self, name: str) -> Vectors:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __or__(self, other: Mapping[str, Vectors]) -> "LazyVectors":
        return LazyVectors({**self._makers, **{name: partial(other.__getitem__, name) for name in other}})
