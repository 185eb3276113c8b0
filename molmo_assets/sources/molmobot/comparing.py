"""Tells whether an h5 file that is already on disk can stay."""

import io
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from molmo_assets.io.checksums import crc_of, trailer_of, without_trailer
from molmo_assets.sources.molmobot.h5 import MASK, SHIPPED_MASK, bounded, record_shipped_mask


def can_be_opened(path: Path) -> bool:
    try:
        h5py.File(path, "r", locking=False).close()
    except OSError:
        return False
    return True


def holds_the_same_episodes(held: Path, shipped: Path) -> bool:
    """Whether `held` is `shipped`, apart from the masks, video names and stats that anyone has added."""
    try:
        with h5py.File(held, "r", locking=False) as old, h5py.File(shipped, "r", locking=False) as new:
            was_shipped, is_shipped = _mask(old, SHIPPED_MASK if SHIPPED_MASK in old else MASK), _mask(new)
            if SHIPPED_MASK in old and not np.array_equal(was_shipped, is_shipped):
                return False
            paths = _episode_datasets(new)
            return paths == _episode_datasets(old) and all(_bytes(old[path]) == _bytes(new[path]) for path in paths)
    except (OSError, RuntimeError, KeyError, ValueError, TypeError):
        return False


def keep_held_file(held: Path, shipped: Path, *, sealed: bool) -> None:
    """Removes `shipped`, or puts a copy of `held` there that will not be taken for an altered or a shipped one."""
    with h5py.File(held, "r", locking=False) as old, h5py.File(shipped, "r", locking=False) as new:
        mask = _mask(new)
        is_mask_clear = SHIPPED_MASK in old or np.array_equal(_mask(old), mask)
    if is_mask_clear and not sealed:
        return shipped.unlink()
    copy = io.BytesIO(without_trailer(held.read_bytes()))
    if not is_mask_clear:
        with h5py.File(copy, "r+") as h5:
            record_shipped_mask(h5, mask)
    shipped.write_bytes(copy.getvalue() + trailer_of(copy.getvalue(), crc_of(shipped)))


def _mask(file: h5py.File, name: str = MASK) -> NDArray[np.bool_]:
    return np.array(bounded(file[name]) if name in file else [], dtype=bool)


def _episode_datasets(file: h5py.File) -> list[str]:
    paths: list[str] = []
    file.visititems(lambda path, found: paths.append(path) if isinstance(found, h5py.Dataset) else None)
    return sorted(path for path in paths if path.startswith("traj_") and "/sensor_data/" not in path)


def _bytes(dataset: h5py.Dataset) -> object:
    values = np.asarray(bounded(dataset)[()])
    return values.tolist() if values.dtype.hasobject else values.tobytes()
