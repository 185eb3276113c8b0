"""Tar, zip and numpy files whose bytes depend on their content alone."""

import hashlib
import io
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.digests import Checksum
from molmo_assets.formats.scratch import Blob

_BLOCK = tarfile.BLOCKSIZE
_BLANK = tarfile.TarInfo().tobuf(tarfile.PAX_FORMAT)
_BLANK_CHECKSUM = int(_BLANK[148:154], 8)


def write_tar(target: Path, members: Iterable[tuple[str, Blob]]) -> Checksum:
    """Sums the bytes on their way out, so that nothing has to read them back."""
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with target.open("wb", buffering=1 << 20) as tar:
        for piece in _tar_pieces(members):
            digest.update(piece)
            tar.write(piece)
        return {"bytes": tar.tell(), "sha256": digest.hexdigest()}


def _tar_pieces(members: Iterable[tuple[str, Blob]]) -> Iterator[bytes]:
    padding = b""
    for name, blob in members:
        yield padding + tar_header(name, blob.size)
        yield from blob.chunks()
        padding = bytes(-blob.size % _BLOCK)
    yield padding + bytes(2 * _BLOCK)


def tar_header(name: str, size: int) -> bytes:
    """The bytes that `tarfile` gives. It takes as long over them as a picture takes to write."""
    if not name.isascii() or len(name) > tarfile.LENGTH_NAME or size >= 8**11:
        extended = tarfile.TarInfo(name)
        extended.size = size
        return extended.tobuf(tarfile.PAX_FORMAT)
    text, digits = name.encode(), b"%011o" % size
    checksum = _BLANK_CHECKSUM + sum(text) + sum(digits) - 11 * ord("0")
    return b"%s%s%s%s%06o%s" % (text, _BLANK[len(text) : 124], digits, _BLANK[135:148], checksum, _BLANK[154:])


def write_zip(target: Path | IO[bytes], members: Iterable[tuple[str, bytes]]) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content)


def npy_bytes(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def npz_bytes(*, compress: bool = False, pickled: bool = False, **arrays: Any) -> bytes:
    buffer = io.BytesIO()
    with _npz(buffer, compress) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array, allow_pickle=pickled)
    return buffer.getvalue()


def write_stacked_npz(
    target: Path, name: str, shape: tuple[int, ...], slices: Iterable[NDArray[Any]], dtype: str
) -> Blob:
    """One array, from its slices, so that it is never in memory whole."""
    with (
        target.open("wb") as file,
        _npz(file, True) as archive,
        archive.open(f"{name}.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        for values in slices:
            member.write(values.astype(dtype, copy=False).tobytes())
    return Blob.of_file(target)


def first_array_shape(npz: IO[bytes] | Path) -> tuple[int, ...]:
    with zipfile.ZipFile(npz) as archive, archive.open(archive.namelist()[0]) as member:
        np.lib.format.read_magic(member)
        return tuple(np.lib.format.read_array_header_1_0(member)[0])


def _npz(file: IO[bytes], compress: bool) -> zipfile.ZipFile:
    # The quickest level gets most of the gain on depth, at a fraction of the time of numpy's default.
    return zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED, compresslevel=1)
