"""A member's bytes as something to train on."""

import io
import math
import pickle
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

from molmo_assets.core.errors import is_software_fault
from molmo_assets.io.pickles import load_plain_pickle
from molmo_assets.io.tars import is_litter
from molmo_assets.video.container import probe
from molmo_assets.video.pyav import as_picture, decoded_frames
from molmo_assets.video.types import Clip

MemberDecoder = Callable[[bytes], Any]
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


def _blaming_the_bytes(read: MemberDecoder, content: bytes, sound: Callable[[], list[bytes]]) -> Any:
    """For readers that bad bytes can lead to a TypeError or the like. A fault of the software fails sound bytes too."""
    try:
        return read(content)
    except Exception as error:
        if not is_software_fault(error):
            raise
        for each in sound():
            read(each)
        raise ValueError(str(error)) from error


def _sound_pickles() -> list[bytes]:
    value = {"array": np.zeros(2), "scalar": np.float32(1), "objects": np.array([{}]), "others": (b"\xff", Path())}
    return [pickle.dumps(value, protocol) for protocol in (2, 5)]


def _sound_headers() -> list[bytes]:
    files = {version: io.BytesIO() for version in ((1, 0), (2, 0))}
    for version, file in files.items():
        np.lib.format.write_array(file, np.zeros(0), version)
    return [file.getvalue() for file in files.values()]


def plain_pickle(content: bytes) -> Any:
    return _blaming_the_bytes(load_plain_pickle, content, _sound_pickles)


@lru_cache(maxsize=256)
def _known_npy_header(header: bytes) -> Any:
    """Parsing it takes longer than reading a small array, and most are alike."""
    return _blaming_the_bytes(_npy_header, header, _sound_headers)


def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file, formats = io.BytesIO(header), np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    return read(file)


def npy(content: bytes) -> Any:
    """An array of objects goes through the allow-list, and one that only wraps a value gives that value."""
    width = 2 if content[6] == 1 else 4
    start = 8 + width + int.from_bytes(content[8 : 8 + width], "little")
    shape, is_fortran, dtype = _known_npy_header(content[:start])
    if dtype.hasobject:
        return plain_pickle(content[start:])
    if bool in map(type, shape) or math.prod(shape) * dtype.itemsize > len(content) - start:
        raise ValueError(f"its {len(content) - start} bytes are no array of shape {shape} and type {dtype}")
    array = np.ndarray(shape, dtype, content, start, order="F" if is_fortran else "C")
    return array.item() if dtype.kind == "U" and not shape else array.copy()


def named_arrays(content: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = (entry for entry in archive.infolist() if not is_litter(entry.filename))
        return {entry.filename.removesuffix(".npy"): npy(archive.read(entry)) for entry in entries}


def npz(content: bytes) -> Any:
    arrays = named_arrays(content)
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def camera_lines(content: bytes) -> NDArray[np.float32]:
    return np.loadtxt(io.BytesIO(content), np.float32, ndmin=2)


_BUILT_IN: dict[str, MemberDecoder] = {
    ".jpg": jpeg,
    ".jpeg": jpeg,
    ".png": png,
    ".mp4": mp4,
    ".npy": npy,
    ".npz": npz,
    ".json": orjson.loads,
    ".txt": bytes.decode,
    ".pkl": plain_pickle,
    ".pickle": plain_pickle,
}


def decoder_for(key: str, member: str, custom: Mapping[str, MemberDecoder]) -> MemberDecoder:
    extension = f".{member.rpartition('.')[2].lower()}"
    built_in = camera_lines if (key, extension) == ("camera", ".txt") else _BUILT_IN.get(extension, bytes)
    return custom.get(key) or custom.get(extension) or custom.get(extension[1:]) or built_in
