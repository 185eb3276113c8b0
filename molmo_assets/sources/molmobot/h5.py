"""Reads episodes from h5 files, and says precisely what was unexpected."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Camera, ImagePoints, Scene
from molmo_assets.core.errors import BadEpisode, Reason, is_machine_fault, is_software_fault, reader_error
from molmo_assets.core.robots import robot_with
from molmo_assets.core.vectors import Floats, fits_float32
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.io.file_names import require_utf8
from molmo_assets.sources.molmobot.frozen_config import load_frozen_config, stated_render_size, stated_robot
from molmo_assets.sources.molmobot.intrinsics import StoredIntrinsics
from molmo_assets.sources.molmobot.json_rows import parse_rows, stored_text
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, BatchFile
from molmo_assets.sources.molmobot.log import GroupRow, Log
from molmo_assets.sources.molmobot.scenes import parse_scene_fields, phase_names, scene_of

MASK = "valid_traj_mask"
SHIPPED_MASK = "shipped_valid_traj_mask"
"""The mask as it was before our first write; empty if there was none."""

OWN_MASK_MARK = "molmo_assets_format_version"
DECODED_MARK = "molmo_assets_decoded_cameras"

MAX_DATASET_BYTES = 1 << 30
_END_EFFECTORS = ("tcp_pose", "left_tcp_pose", "right_tcp_pose")
_POINTS = "obs/extra/object_image_points"


@contextmanager
def reading(what: str) -> Iterator[None]:
    """HDF5 reports damage through many exception types."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        if is_machine_fault(error):
            raise
        if is_software_fault(error):
            raise reader_error(what, error) from None
        raise BadEpisode(Reason.H5_UNREADABLE, f"{what} cannot be read ({error}).") from None


def bounded(dataset: h5py.Dataset) -> h5py.Dataset:
    """A small file can declare any size. To run out of memory over it would count as the machine's fault."""
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise ValueError(f"{dataset.name} holds no data")
    if dataset.nbytes > MAX_DATASET_BYTES:
        raise ValueError(f"{dataset.name} declares {dataset.nbytes:,} bytes, and the limit is {MAX_DATASET_BYTES:,}")
    return dataset


@contextmanager
def open_batch(file: BatchFile, content: IO[bytes] | None = None, mode: str = "r") -> Iterator["Batch"]:
    """Opens the file on disk to read it, or `content` in its place, in `mode`."""
    if content is None:
        require_utf8(file.path, file.label)
    with reading(file.label):
        # We replace h5 files and never change them in place, so readers need no lock.
        h5 = h5py.File(content, mode) if content else h5py.File(file.path, "r", locking=False)
    with h5:
        yield Batch(file, h5)


def record_shipped_mask(h5: h5py.File, mask: NDArray[np.bool_] | None) -> None:
    """Commercial ordinals count on the shipped mask, and on knowing when there was none."""
    h5[SHIPPED_MASK] = np.zeros(0, dtype=bool) if mask is None else mask
    h5[SHIPPED_MASK].attrs["format_version"] = FORMAT_VERSION


class Batch:
    def __init__(self, file: BatchFile, h5: h5py.File) -> None:
        self.file = file
        self.h5 = h5

    def trajectories(self) -> list[int]:
        with reading(self.file.label):
            return sorted(int(name[5:]) for name in self.h5 if re.fullmatch(r"traj_(0|[1-9]\d*)", name))

    def mask(self) -> NDArray[np.bool_] | None:
        return self._mask(MASK)

    def own_mask(self) -> NDArray[np.bool_] | None:
        """The mask, if our validation wrote it."""
        with reading(self.file.label):
            return self.mask() if MASK in self.h5 and OWN_MASK_MARK in self.h5[MASK].attrs else None

    def decoded_cameras(self) -> str:
        """Which videos were searched for damage when the mask was made."""
        with reading(self.file.label):
            return str(self.h5[MASK].attrs.get(DECODED_MARK, "")) if MASK in self.h5 else ""

    def shipped_mask(self) -> NDArray[np.bool_] | None:
        with reading(self.file.label):
            mask = self._mask(SHIPPED_MASK if SHIPPED_MASK in self.h5 else MASK)
        return mask if mask is not None and mask.size else None

    def _mask(self, name: str) -> NDArray[np.bool_] | None:
        with reading(f"{name} of {self.file.label}"):
            return np.asarray(bounded(self.h5[name])[()], dtype=bool).ravel() if name in self.h5 else None

    def trajectory(self, traj: int) -> "Trajectory":
        with reading(f"traj_{traj}"):
            return Trajectory(self.file, traj, _group(self.h5[f"traj_{traj}"]))


class Trajectory:
    """One `traj_<i>` group. Each part is read alone, so a broken episode can still be described."""

    def __init__(self, file: BatchFile, traj: int, group: h5py.Group) -> None:
        self.file = file
        self.key = file.key(traj)
        self.group = group

    def log(self, video_exists: Callable[[Path], bool] = Path.is_file) -> Log:
        with reading(f"traj_{self.key.traj}"):
            actions = {key: self.rows(f"actions/{key}") for key in self._action_keys}
            qpos, qvel = self._agent["qpos"], self._agent["qvel"]
            return Log(
                ref=self.key,
                robot=self.robot,
                steps=self.steps,
                scene=self.scene,
                success=self.success,
                cameras={name: self._camera(name, video_exists) for name in self.camera_names},
                qpos=qpos,
                qvel=qvel,
                stored_actions=actions,
                end_effectors=self._end_effectors(),
                base_poses=self._poses("robot_base_pose"),
                phases=self._phases(),
                retries=self._retries(),
            )

    @cached_property
    def _action_keys(self) -> list[str]:
        if not (keys := self._names_in("actions")):
            raise BadEpisode(Reason.ACTIONS_MISSING, "it has no actions.")
        return keys

    @cached_property
    def steps(self) -> int:
        with reading("actions"):
            return len(with_rows(self.group["actions"][self._action_keys[0]]))

    @cached_property
    def _agent(self) -> dict[str, list[GroupRow]]:
        keys = self._names_in("obs/agent")
        for required in ("qpos", "qvel"):
            if required not in keys:
                raise BadEpisode(Reason.STATE_MISSING, f"it has no obs/agent/{required}.")
        return {key: self.rows(f"obs/agent/{key}", by_group=key in ("qpos", "qvel")) for key in keys}

    @cached_property
    def robot(self) -> str:
        with reading("obs/agent/qpos"):
            first = parse_rows(with_rows(bounded(self.group["obs/agent/qpos"]))[:1], "obs/agent/qpos")
        joints = first[0] if first and type(first[0]) is dict else {}
        widths = {group: len(values) for group, values in joints.items() if type(values) is list}
        return robot_with(widths, stated_robot(self.frozen_config))

    @cached_property
    def frozen_config(self) -> Any:
        return load_frozen_config(self.scene_fields.get("frozen_config"))

    @cached_property
    def success(self) -> bool | None:
        with reading("success"):
            flags = self._array("success")
            return bool(flags[-1]) if flags is not None and len(flags) else None

    @cached_property
    def scene_fields(self) -> dict[str, Any]:
        """`obs_scene` as stored; empty if it is absent or not JSON, as training needs none of it."""
        with reading("obs_scene"):
            stored = bounded(self.group["obs_scene"])[()] if "obs_scene" in self.group else b"{}"
        return parse_scene_fields(stored)

    @cached_property
    def scene(self) -> Scene:
        return scene_of(self.scene_fields)

    @cached_property
    def stored_video_names(self) -> dict[str, str]:
        """What `obs/sensor_data` says, by stream. The release often leaves it empty."""
        with reading("obs/sensor_data"):
            streams = self._names_in("obs/sensor_data")
            return {stream: stored_text(bounded(self.group["obs/sensor_data"][stream])[()]) for stream in streams}

    @cached_property
    def camera_names(self) -> list[str]:
        named = {stream.removesuffix(DEPTH_SUFFIX) for stream in self.stored_video_names}
        return sorted(named.union(name.removesuffix(DEPTH_SUFFIX) for name in self._names_in("obs/sensor_param")))

    def video_path(self, stream: str) -> Path:
        """`stream` is a camera's name, with `_depth` after it for its depth video."""
        name = self.stored_video_names.get(stream) or self.file.video_name(self.key.traj, stream)
        if "/" in name or "\0" in name:
            raise BadEpisode(Reason.VIDEO_MISSING, f"obs/sensor_data/{stream} is {name!r}, not a file name.")
        return self.file.path.parent / name

    def visibility_counts(self) -> dict[str, dict[str, int]] | None:
        """By object and camera, how many points show in the first frame; None if that is not recorded."""
        with reading(_POINTS):
            if (stored := self.group.get(_POINTS)) is None:
                return None
            if isinstance(stored, h5py.Group):
                return {
                    name: {camera: int(np.ravel(bounded(seen["num_points"])[0])[0]) for camera, seen in views.items()}
                    for name, views in stored.items()
                }
            first = bounded(stored)[0]
            try:
                row = json.loads(stored_text(first))  # Python's parser, since a NaN among the points is no matter here.
            except (ValueError, RecursionError):
                raise BadEpisode(Reason.ROW_UNREADABLE, f"{_POINTS} row 0 is cut off or is not JSON.") from None
            return {name: {camera: len(seen) for camera, seen in views.items()} for name, views in row.items()}

    def image_points(self) -> list[ImagePoints] | None:
        """For each step; None if they are not recorded."""
        with reading(_POINTS):
            if (stored := self.group.get(_POINTS)) is None:
                return None
            count = self.steps
            if isinstance(stored, h5py.Dataset):
                rows = self.rows(_POINTS)
                return [
                    {
                        name: {camera: _pairs(seen) for camera, seen in views.items()}
                        for name, views in rows[step].items()
                    }
                    for step in range(count)
                ]
            points: list[ImagePoints] = [{name: {} for name in stored} for _ in range(count)]
            for name, views in stored.items():
                for camera, seen in views.items():
                    counts = bounded(seen["num_points"])[:count].reshape(count).astype(int).tolist()
                    by_step = bounded(seen["points"])[:count].tolist()
                    for row, padded, known in zip(points, by_step, counts, strict=True):
                        row[name][camera] = padded[:known]
            return points

    def rows(self, path: str, *, by_group: bool = True) -> list[GroupRow]:
        with reading(path):
            self._require_a_row_per_step(path, stored := bounded(self.group[path]))
            rows = parse_rows(stored[()], path)
        if path.startswith("actions/") and rows:
            # The dummy and the end mark are no actions, so whatever JSON they hold will do.
            rows[0], rows[-1] = (row if type(row) is dict else {} for row in (rows[0], rows[-1]))
        for index in (index for index, row in enumerate(rows) if by_group and type(row) is not dict):
            raise BadEpisode(Reason.ROW_UNREADABLE, f"{path} row {index} is not a JSON object.")
        return rows

    def _names_in(self, path: str) -> list[str]:
        with reading(path):
            return list(_group(self.group[path])) if path in self.group else []

    def _array(self, path: str) -> NDArray[Any] | None:
        if (dataset := self.group.get(path)) is None:
            return None
        self._require_a_row_per_step(path, bounded(dataset))
        return np.asarray(dataset[()])

    def _require_a_row_per_step(self, path: str, stored: h5py.Dataset) -> None:
        if len(with_rows(stored)) != self.steps:
            raise BadEpisode(
                Reason.LENGTH_MISMATCH,
                f"{path} has {len(stored)} rows, but actions/{self._action_keys[0]} has {self.steps}.",
            )

    def _matrices(self, camera: str, name: str, shape: tuple[int, int]) -> Floats | None:
        path = f"obs/sensor_param/{camera}/{name}"
        if (stored := self._array(path)) is None:
            return None
        if stored.shape[1:] != shape or stored.dtype.kind not in "fiu":
            found = f"{stored.shape[1:]} matrices of {stored.dtype}"
            raise BadEpisode(Reason.CAMERA_INVALID, f"{path} holds {found}, not {shape} of numbers.")
        if not fits_float32(stored):
            raise BadEpisode(Reason.NOT_FINITE, f"{path} holds a value that is not finite.")
        return stored.astype(np.float64)

    def _camera(self, name: str, video_exists: Callable[[Path], bool]) -> Camera:
        depth = self.video_path(name + DEPTH_SUFFIX)
        has_depth = name + DEPTH_SUFFIX in self.stored_video_names or video_exists(depth)
        self._matrices(name, "extrinsic_cv", (3, 4))  # Only checked: it is the inverse of the pose below.
        matrices = self._matrices(name, "intrinsic_cv", (3, 3))
        return Camera(
            name=name,
            video=self.video_path(name),
            depth_video=depth if has_depth else None,
            intrinsics=None if matrices is None else StoredIntrinsics(matrices, stated_render_size(self.frozen_config)),
            # Despite its name this has OpenCV axes, so nothing is flipped.
            world_from_camera=self._matrices(name, "cam2world_gl", (4, 4)),
        )

    def _extra(self, name: str, *row_shape: int) -> NDArray[Any] | None:
        """None unless it is as expected, since most training needs none of these."""
        stored = self.group.get(f"obs/extra/{name}")
        fits = isinstance(stored, h5py.Dataset) and stored.shape == (self.steps, *row_shape)
        return np.asarray(stored[()]) if fits and stored.dtype.kind in "fiu" else None

    def _poses(self, name: str) -> Floats | None:
        return None if (stored := self._extra(name, 7)) is None else stored.astype(np.float64)

    def _phases(self) -> list[str]:
        numbers = self._extra("policy_phase")
        return [] if numbers is None else phase_names(self.scene_fields, numbers.tolist())

    def _retries(self) -> int | None:
        counts = self._extra("policy_num_retries")
        return int(counts.max(initial=0)) if counts is not None and (np.abs(counts) < 2**31).all() else None

    def _end_effectors(self) -> dict[str, Floats]:
        stored = {name.removesuffix("_pose"): self._poses(name) for name in _END_EFFECTORS}
        poses = {name: found for name, found in stored.items() if found is not None}
        if "tcp" in poses and (self.robot == "rby1" or "left_tcp" in poses):
            poses = {"left_tcp": poses.pop("tcp")} | poses  # It is the left hand's, whichever arm does the work.
        return poses


def _group(found: h5py.Group) -> h5py.Group:
    if not isinstance(found, h5py.Group):
        raise ValueError(f"{found.name} is not a group")
    return found


def with_rows(found: h5py.Dataset) -> h5py.Dataset:
    if not (isinstance(found, h5py.Dataset) and found.shape):
        raise ValueError(f"{found.name} has no rows")
    return found


def _pairs(points: Any) -> list[list[float]]:
    return [[float(x), float(y)] for x, y in points]
