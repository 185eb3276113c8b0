"""A WebDataset window's members as arrays: (cameras, frames, ...), or (frames, ...) for what no camera owns."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import simplejpeg

from molmo_assets.loaders.shards import decoding
from molmo_assets.loaders.shards.decoding import MemberDecoder

_PLACE = re.compile(r"[^.]+\.(\w+)\.\((-?\d+),(\d+)\)")
_PER_WINDOW = {"pose", "intrinsics", "timestep", "time_cam", "is_pad", "action"}
_IN_LOWDIM = {*_PER_WINDOW, "action_is_pad", "state", "language", "lowdim"}
_WITHOUT_CAMERA = {"action", "action_is_pad", "state"}
_ONE_VALUE = {"language", "lat_language"}
_STORED_IN = {"action_is_pad": "action", "optical_flow_timestep": "optical_flow"}
_Grid = dict[tuple[int, int], Any]
"""By time and camera."""


def labels_for(keys: Sequence[str] | None) -> set[str] | None:
    """The labels of the members that may hold these keys."""
    if keys is None:
        return None
    return {_STORED_IN.get(key, key) for key in keys} | ({"lowdim"} if _IN_LOWDIM.intersection(keys) else set())


def decode_window(contents: Mapping[str, tuple[str, bytes]], custom: Mapping[str, MemberDecoder]) -> dict[str, Any]:
    stored: dict[str, _Grid] = defaultdict(dict)
    decoders: dict[str, MemberDecoder] = {}
    for name, content in contents.values():
        if not (place := _PLACE.match(name)):
            raise ValueError(f"{name} is not the name of a window's member")
        stored[place[1]][int(place[2]), int(place[3])] = content
        if place[1] not in decoders:
            decoders[place[1]] = decoding.decoder_for(place[1], name, custom)

    sample: dict[str, Any] = {}
    grids: dict[str, _Grid] = defaultdict(dict)
    for label, grid in stored.items():
        decode = decoders[label]
        if label in _ONE_VALUE:
            sample[label] = decode(grid[min(grid)])
        elif decode is decoding.jpeg:
            sample[label] = _pictures(_by_camera(grid))
        elif decode is decoding.npz and label == "lowdim":
            for at, content in grid.items():
                for name, value in decoding.named_arrays(content).items():
                    grids[name][at] = value
        elif decode is decoding.npz and label in _PER_WINDOW:
            for content in grid.values():
                grids[label] |= _as_grid(label, decode(content))
        else:
            grids[label] = {at: decode(content) for at, content in grid.items()}
    if isinstance(next(iter(grids.get("action", {}).values()), None), dict):
        chunks = grids["action"]
        if not all(isinstance(chunk, dict) for chunk in chunks.values()):
            raise ValueError("its actions are not all stored alike")
        grids["action"] = {at: chunk["action"] for at, chunk in chunks.items()}
        grids["action_is_pad"] = {at: chunk["is_pad"] for at, chunk in chunks.items()}
    if "optical_flow" in grids:
        # The first frame and padding have none, so its frames are not those of the pictures.
        grids["optical_flow_timestep"] = {at: np.array(at[0]) for at in grids["optical_flow"]}
    return sample | {name: _arranged(name, _by_camera(grid)) for name, grid in grids.items()}


def _as_grid(label: str, value: Any) -> _Grid:
    def is_place(at: Any) -> bool:
        return isinstance(at, tuple) and len(at) == 2 and all(isinstance(n, int | np.integer) for n in at)

    if not isinstance(value, dict) or not all(map(is_place, value)):
        raise ValueError(f"its {label} is not stored by time and camera")
    return value


def _by_camera(grid: _Grid) -> list[list[Any]]:
    rows: dict[int, list[Any]] = defaultdict(list)
    for time, camera in sorted(grid):
        rows[camera].append(grid[time, camera])
    return [rows[camera] for camera in range(max(rows) + 1)]


def _arranged(name: str, cameras: list[list[Any]]) -> Any:
    if name in _ONE_VALUE:
        return cameras[0][0]
    if name in _WITHOUT_CAMERA:
        return np.array(cameras[0]) if _are_alike(cameras[0]) else cameras[0]
    if len(set(map(len, cameras))) == 1 and _are_alike([value for row in cameras for value in row]):
        return np.array(cameras)
    return [np.array(row) if _are_alike(row) else row for row in cameras]


def _are_alike(values: list[Any]) -> bool:
    return all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)


def _pictures(cameras: list[list[bytes]]) -> Any:
    """Decodes straight into the result: stacking afterwards would cost a fifth as much again."""
    shapes = [(len(row), *simplejpeg.decode_jpeg_header(row[0])[:2], 3) for row in cameras]
    are_alike = len(set(shapes)) == 1
    clips = np.empty((len(shapes), *shapes[0]), np.uint8) if are_alike else [np.empty(s, np.uint8) for s in shapes]
    for clip, row in zip(clips, cameras, strict=True):
        for picture, content in zip(clip, row, strict=True):
            if simplejpeg.decode_jpeg(content, buffer=picture).shape != picture.shape:
                raise ValueError("one camera's pictures differ in size")
    return clips
