"""Balls on a tiled floor, ray-traced through a pinhole camera, so that stored geometry can be tested."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.vectors import Floats
from molmo_assets.video.types import Picture

Depth = NDArray[np.float32]
_TEXELS = 256
_TEXELS_PER_M = 320


@dataclass(frozen=True)
class Ball:
    centre: Floats
    radius_m: float
    colour: tuple[int, int, int]


@dataclass(frozen=True)
class Lens:
    width: int
    height: int
    fov_y_deg: float

    def focal_px(self, height: int | None = None) -> float:
        return float((height or self.height) / 2 / np.tan(np.radians(self.fov_y_deg / 2)))

    def project(self, world_from_camera: Floats, point: Floats) -> Floats:
        """Pixel x and y, and depth."""
        x, y, z = (point - world_from_camera[:3, 3]) @ world_from_camera[:3, :3]
        return np.array([self.focal_px() * x / z + self.width / 2, self.focal_px() * y / z + self.height / 2, z])


def look_at(eye: Floats, target: Floats) -> Floats:
    """Camera to world, with OpenCV axes, in a world whose z is up."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    return np.vstack([np.column_stack([right, np.cross(forward, right), forward, eye]), [0, 0, 0, 1]])


@cache
def _rays(lens: Lens) -> tuple[Depth, Depth]:
    """x and y at depth 1, through the centre of each column and row."""
    x, y = ((np.arange(size) + 0.5 - size / 2) / lens.focal_px() for size in (lens.width, lens.height))
    return x.astype(np.float32)[None, :], y.astype(np.float32)[:, None]


@cache
def _floor_texture(seed: int) -> Picture:
    random = np.random.default_rng(seed)
    tiles = np.add.outer(np.arange(_TEXELS) // 32, np.arange(_TEXELS) // 32) % 2
    grain = np.kron(random.integers(-14, 15, (_TEXELS // 2, _TEXELS // 2)), np.ones((2, 2), int))
    tint = np.array([20, 0, -20]) * random.uniform(-1, 1)
    return np.asarray((120 + 50 * tiles + grain)[..., None] + tint, dtype=np.uint8).reshape(-1, 3)


def render_floor(lens: Lens, world_from_camera: Floats, seed: int) -> tuple[Picture, Depth]:
    x, y = _rays(lens)
    pose = world_from_camera.astype(np.float32)
    along = [pose[axis, 0] * x + (pose[axis, 1] * y + pose[axis, 2]) for axis in range(3)]
    depth = pose[2, 3] / np.maximum(-along[2], np.float32(0.05))
    u, v = (((pose[i, 3] + 64 + depth * along[i]) * _TEXELS_PER_M).astype(np.int32) % _TEXELS for i in (0, 1))
    picture = _floor_texture(seed).take(u * _TEXELS + v, axis=0)
    picture[along[2] > -0.05] = (205, 215, 225)
    return picture, depth


def draw_ball(picture: Picture, depth: Depth, lens: Lens, world_from_camera: Floats, ball: Ball) -> None:
    centre = (ball.centre - world_from_camera[:3, 3]) @ world_from_camera[:3, :3]
    if centre[2] <= ball.radius_m * 1.1:
        return
    column, row, _ = lens.project(world_from_camera, ball.centre)
    reach = lens.focal_px() * ball.radius_m * np.linalg.norm(centre) / centre[2] / (centre[2] - ball.radius_m) + 2
    rows, columns = (slice(max(0, int(mid - reach)), max(0, int(mid + reach))) for mid in (row, column))
    x, y = _rays(lens)[0][:, columns], _rays(lens)[1][rows]
    cx, cy, cz = centre.tolist()
    length_sq, towards = x * x + (y * y + 1), x * cx + (y * cy + cz)
    inside = towards * towards - length_sq * float(centre @ centre - ball.radius_m**2)
    root = np.sqrt(np.maximum(inside, 0))
    distance = (towards - root) / length_sq
    seen = (inside > 0) & (distance < depth[rows, columns])
    facing = (root / np.sqrt(length_sq))[seen] / ball.radius_m
    depth[rows, columns][seen] = distance[seen]
    picture[rows, columns][seen] = (0.6 + 0.4 * facing[:, None]) * ball.colour
