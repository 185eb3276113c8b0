"""Tar files whose bytes depend on their members alone."""

import io
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.formats.scratch import Blob

_BLOCK = tarfile.BLOCKSIZE


def write_tar(target: Path, members: Iterable[tuple[str, Blob]]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb", buffering=1 << 20) as tar:
        for name, blob in members:
            header = tarfile.TarInfo(name)
            header.size = blob.size
            tar.write(header.tobuf(tarfile.PAX_FORMAT))
            tar.writelines(blob.chunks())
            tar.write(bytes(-blob.size % _BLOCK))
        tar.write(bytes(2 * _BLOCK))


def npy_bytes(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
