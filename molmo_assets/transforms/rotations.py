"""`rotations_6d`: each quaternion as the first two rows of its matrix, which have no jumps."""

from dataclasses import replace

import numpy as np

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import quaternions_xyzw, rotations_from_wxyz
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.transforms.dimensions import columns_of, each_changed, group_of

QUATERNION = ("qw", "qx", "qy", "qz")
SIX_D = ("r00", "r01", "r02", "r10", "r11", "r12")


def rotations_6d(episode: Episode) -> Episode:
    return replace(episode, actions=each_changed(episode.actions, _in_6d), states=each_changed(episode.states, _in_6d))


def rotation_axes(vectors: Vectors, group: str) -> tuple[str, ...]:
    """Empty for a group without a rotation."""
    return next((axes for axes in (QUATERNION, SIX_D) if {f"{group}_{axis}" for axis in axes} <= {*vectors.names}), ())


def matrices_of(vectors: Vectors, group: str) -> Floats:
    """(steps, 3, 3), from either form."""
    axes = rotation_axes(vectors, group)
    values = columns_of(vectors, [f"{group}_{axis}" for axis in axes])
    if axes == SIX_D:
        return np.stack([values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])], axis=1)
    if not np.isfinite(matrices := rotations_from_wxyz(values)).all():
        raise BadEpisode(Reason.NOT_FINITE, f"its {group} has a quaternion of zeros.")
    return matrices


def as_axes(matrices: Floats, axes: tuple[str, ...]) -> Floats:
    return matrices[:, :2].reshape(-1, 6) if axes == SIX_D else np.roll(quaternions_xyzw(matrices), 1, axis=1)


def _in_6d(vectors: Vectors) -> Vectors:
    columns: list[tuple[str, Floats]] = []
    for name, values in zip(vectors.names, vectors.values.T, strict=True):
        group = group_of(name)
        if rotation_axes(vectors, group) != QUATERNION or name.removeprefix(f"{group}_") not in QUATERNION:
            columns.append((name, values))
        elif name == f"{group}_qw":
            rows = as_axes(matrices_of(vectors, group), SIX_D)
            columns += zip((f"{group}_{axis}" for axis in SIX_D), rows.T, strict=True)
    names, changed = zip(*columns, strict=True)
    return replace(vectors, values=np.column_stack(changed), names=names)
