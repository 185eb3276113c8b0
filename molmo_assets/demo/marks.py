"""Marks that say which episode and step a frame or a row came from, so that both can be traced.

The top twelfth of each picture is 24 black or white cells: 10 bits of the episode's serial number,
4 of the camera's place in name order and 10 of the step, high bit first. In depth, white is 0.5 m
and black 0.1 m. The first joint of the arm (RBY1: the left arm) is (serial * 1024 + step) / 2**20.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CELLS = 24


def stamp(picture: NDArray[Any], serial: int, camera: int, step: int, *, black: float, white: float) -> None:
    height, width = picture.shape[:2]
    bits = (serial << 14 | camera << 10 | step) >> np.arange(_CELLS)[::-1] & 1
    strip = np.where(bits[np.arange(width) * _CELLS // width], white, black)
    picture[: height // 12] = strip if picture.ndim == 2 else strip[:, None]


def joint_mark(serial: int, steps: int) -> NDArray[np.float64]:
    return (serial * 1024 + np.arange(steps, dtype=np.float64)) / 2**20
