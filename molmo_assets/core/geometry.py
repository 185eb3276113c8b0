"""Rotations and intrinsics, in the forms that formats ask for."""

import numpy as np

from molmo_assets.core.vectors import Floats


def quaternions_xyzw(rotations: Floats) -> Floats:
    """(N, 3, 3) to (N, 4), with w >= 0."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    # Row i of this matrix is the quaternion times 4 q[i]. The row with the largest q[i] is the exact one.
    scaled = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    ).transpose(2, 0, 1)
    best = scaled[np.arange(len(scaled)), scaled.diagonal(axis1=1, axis2=2).argmax(axis=1)]
    unit: Floats = best / np.linalg.norm(best, axis=1, keepdims=True)
    return np.where(unit[:, 3:] < 0, -unit, unit)


def without_sign_jumps(quaternions: Floats) -> Floats:
    """(N, 4). q and -q are one rotation, but to a network a jump between them is a large motion."""
    jumps = np.sum(quaternions[1:] * quaternions[:-1], axis=1) < 0
    is_negated = np.append(False, np.cumsum(jumps) % 2 == 1)
    return np.where(is_negated[:, None], -quaternions, quaternions)


def rotations_from_wxyz(quaternions: Floats) -> Floats:
    """(N, 4) to (N, 3, 3)."""
    with np.errstate(invalid="ignore"):
        w, x, y, z = (quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)).T
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.array(rows).transpose(2, 0, 1)


def intrinsic_matrices(intrinsics: Floats) -> Floats:
    """(N, 4) of fx, fy, cx, cy to (N, 3, 3)."""
    matrices = np.tile(np.eye(3), (len(intrinsics), 1, 1))
    matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]] = intrinsics
    return matrices


def euler_xyz(rotations: Floats) -> Floats:
    """(N, 3, 3) to (N, 3): roll, pitch and yaw, such that R = Rz(yaw) Ry(pitch) Rx(roll)."""
    (xx, xy, xz), (yx, yy, yz), (zx, _, _) = rotations.transpose(1, 2, 0)
    yaw = np.arctan2(yx, xx)
    # Roll is worked out from the yaw as found, so that the two still fit where the pitch is a right angle.
    cos, sin = np.cos(yaw), np.sin(yaw)
    roll = np.arctan2(sin * xz - cos * yz, cos * yy - sin * xy)
    return np.stack([roll, np.arctan2(-zx, np.hypot(xx, yx)), yaw], axis=1)
