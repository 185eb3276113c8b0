"""What each kind of Radym file holds, from its bytes. The caller names the file when one of these fails."""

import io
import math
import zipfile
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import UsageError
from molmo_assets.video.pyav_versions import ONE_THREAD

MAX_MEMBER_BYTES = 256 << 20
"""Of an array or a picture, once decompressed. A frame of 8K flow fits."""
_EXR_TYPES = (np.uint32, np.float16, np.float32)


@dataclass(frozen=True)
class Table:
    """Values for some of a video's frames."""

    frames: NDArray[np.int64]
    """Ascending."""
    rows: NDArray[Any]


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    _require_within_limit(name, size := archive.getinfo(name).file_size)
    with archive.open(name) as member:
        return member.read(size)


def _require_within_limit(what: str, size: int) -> None:
    """A small file can declare any size. To run out of memory over it would count as the machine's fault."""
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"{what} declares {size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}")


def _parse_npy(content: bytes) -> NDArray[Any]:
    file, formats = io.BytesIO(content), np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    _require_within_limit("an array", math.prod(shape) * dtype.itemsize)
    return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))


def parse_table(content: bytes) -> Table:
    if not content.startswith(b"PK"):  # numpy would take it for a pickle, and advise loading it unsafely.
        raise ValueError("it is not an npz file")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not {"inds.npy", "data.npy"} <= set(archive.namelist()):
            raise ValueError("it needs the arrays inds and data")
        frames, rows = (_parse_npy(read_member(archive, name)) for name in ("inds.npy", "data.npy"))
    if frames.dtype.kind not in "iuf" or rows.dtype.kind not in "iuf":
        raise ValueError("inds and data must hold numbers")
    if frames.ndim != 1 or rows.shape[:1] != frames.shape:
        raise ValueError(f"inds has the shape {frames.shape}, but data has {rows.shape}")
    if not np.isfinite(frames).all() or (frames % 1).any() or len(np.unique(frames)) != len(frames):
        raise ValueError("inds must be whole numbers, each given once")
    order = np.argsort(frames)
    return Table(frames[order].astype(np.int64), rows[order])


def parse_exr(content: bytes, names: str) -> list[NDArray[Any]]:
    """The channels with these one-letter names, each (H, W) and of its stored type."""
    import OpenEXR

    # Not OpenEXR.File, which answers damage by printing to stdout.
    image = OpenEXR.InputFile(io.BytesIO(content))
    header = image.header()
    channels, window = header["channels"], header["dataWindow"]
    if missing := [name for name in names if name not in channels]:
        raise ValueError(f"it has no channel {missing[0]}, only {', '.join(channels)}")
    shape = window.max.y - window.min.y + 1, window.max.x - window.min.x + 1
    _require_within_limit("its picture", math.prod(shape) * len(names) * np.dtype(np.float32).itemsize)
    planes = zip(names, image.channels(list(names)), strict=True)
    return [np.frombuffer(plane, _EXR_TYPES[channels[name].type.v]).reshape(shape) for name, plane in planes]


def parse_png(content: bytes) -> NDArray[Any]:
    """Labels as stored: (H, W) for grey values or palette indices, and (H, W, C) for colours."""
    codec: Any = av.CodecContext.create("png", "r")
    codec.thread_count, codec.options = 1, {"max_pixels": str(MAX_MEMBER_BYTES // 4)}
    (frame,) = codec.decode(av.Packet(content))
    if frame.format.name in ("monob", "ya8"):
        frame = frame.reformat(format="gray", **ONE_THREAD)
    return np.array(frame.to_ndarray()[0] if frame.format.name == "pal8" else frame.to_ndarray())


def parse_latent(content: bytes) -> NDArray[np.float32]:
    """Without its batch axis. Only tensors and plain arrays are unpickled, so no code in the file runs."""
    try:
        import torch
    except ImportError:
        raise UsageError("latent: these files are written by torch, so reading them needs it. Install torch.") from None

    rebuild = np.empty(0).__reduce__()[0]
    floats = [type(np.dtype(name)) for name in ("float16", "float32", "float64")]
    allowed: list[Any] = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, *floats]
    try:
        with torch.serialization.safe_globals(allowed):
            stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except UnpicklingError:
        stored = None
    if not isinstance(stored, torch.Tensor | np.ndarray):
        raise ValueError("it holds something other than one tensor or array")
    return np.asarray(torch.as_tensor(stored)[0].detach().float().numpy())
