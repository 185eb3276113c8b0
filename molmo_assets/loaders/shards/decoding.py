"""A member's bytes as something to train on."""

import io
import zipfile
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import orjson
import simplejpeg
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from molmo_assets.source.pickles import load_plain_pickle
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip
from molmo_assets.video.pyav import as_picture, decoded_frames

Decoder = Callable[[bytes], Any]
_PNG_AS_STORED = {"gray": "gray", "gray16be": "gray16le", "rgba": "rgba"}


def jpeg(content: bytes) -> Any:
    return simplejpeg.decode_jpeg(content)


def png(content: bytes) -> NDArray[Any]:
    codec: Any = av.CodecContext.create("png", "r")
    codec.thread_count, codec.options = 1, {"err_detect": "crccheck+explode"}
    (frame,) = codec.decode(av.Packet(content)) + codec.decode(None)
    return np.array(frame.to_ndarray(format=_PNG_AS_STORED.get(frame.format.name, "rgb24")))


def mp4(content: bytes) -> NDArray[np.uint8]:
    clip, reformatter = Clip(Path("the tar/its video"), content), VideoReformatter()
    info = probe(clip)
    video = np.empty((info.frames, info.height, info.width, 3), np.uint8)
    for picture, frame in zip(video, decoded_frames(clip), strict=True):
        picture[:] = as_picture(frame, reformatter)
    return video


@lru_cache(maxsize=256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parsing it takes longer than reading a small array, and most are alike."""
    file, formats = io.BytesIO(header), np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    return read(file)


def npy(content: bytes) -> Any:
    """An array of objects goes through the allow-list, and one that only wraps a value gives that value."""
    width = 2 if content[6] == 1 else 4
    start = 8 + width + int.from_bytes(content[8 : 8 + width], "little")
    shape, is_fortran, dtype = _npy_header(content[:start])
    if dtype.hasobject:
        return load_plain_pickle(content[start:])
    array = np.ndarray(shape, dtype, content, start, order="F" if is_fortran else "C")
    return array.item() if dtype.kind == "U" and not shape else array.copy()


def named_arrays(content: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {entry.filename.removesuffix(".npy"): npy(archive.read(entry)) for entry in archive.infolist()}


def npz(content: bytes) -> Any:
    arrays = named_arrays(content)
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def camera_lines(content: bytes) -> NDArray[np.float32]:
    return np.loadtxt(io.BytesIO(content), np.float32, ndmin=2)


_BUILT_IN: dict[str, Decoder] = {
    ".jpg": jpeg,
    ".jpeg": jpeg,
    ".png": png,
    ".mp4": mp4,
    ".npy": npy,
    ".npz": npz,
    ".json": orjson.loads,
    ".txt": bytes.decode,
    ".pkl": load_plain_pickle,
    ".pickle": load_plain_pickle,
}


def decoder_for(key: str, member: str, custom: Mapping[str, Decoder]) -> Decoder:
    extension = f".{member.rpartition('.')[2].lower()}"
    built_in = camera_lines if (key, extension) == ("camera", ".txt") else _BUILT_IN.get(extension, bytes)
    return custom.get(key) or custom.get(extension) or custom.get(extension[1:]) or built_in
