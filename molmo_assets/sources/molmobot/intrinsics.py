"""`intrinsic_cv`, which need not describe the video that it is stored with."""

from dataclasses import dataclass

import numpy as np

from molmo_assets.core.vectors import Floats

_MACROBLOCK = 16


@dataclass(frozen=True)
class StoredIntrinsics:
    matrices: Floats
    """(T, 3, 3)"""
    render_size: tuple[int, int] | None = None
    """Width and height before the video was written, if the episode states them."""

    def __call__(self, width: int, height: int) -> Floats:
        """(T, 4): fx, fy, cx, cy for a video of that size.

        The release stores the matrix of a 480x480 picture with the same vertical field of view.
        A centred matrix that already describes the video comes through unchanged.
        """
        stored = self.matrices
        scale = height / (2 * np.where(stored[:, 1, 2] > 0, stored[:, 1, 2], np.inf))
        centre = np.broadcast_to([width / 2, height / 2], (len(stored), 2))
        return np.column_stack([stored[:, 0, 0] * scale * self.stretch(width, height), stored[:, 1, 1] * scale, centre])

    def stretch(self, width: int, height: int) -> float:
        """How much wider than high the render's pixels are in the video. The writer fills up multiples of 16."""
        described = 2 * self.matrices[0, :2, 2]
        wide, high = self.render_size or (width, height) if described[0] == described[1] else described
        is_filled_up = 0 <= width - wide < _MACROBLOCK and 0 <= height - high < _MACROBLOCK
        return float(width * high / (height * wide)) if is_filled_up and wide > 0 else 1.0
