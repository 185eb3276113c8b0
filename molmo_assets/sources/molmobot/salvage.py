"""Reads as much of a trajectory as can be read."""

import glob
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from molmo_assets.core.episode import Camera, Scene
from molmo_assets.core.errors import BadEpisode
from molmo_assets.sources.base import Remains
from molmo_assets.sources.molmobot.h5 import Trajectory, bounded, open_batch, reading, with_rows
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, BatchFile
from molmo_assets.sources.molmobot.log import GroupRow, Log

_T = TypeVar("_T")


def salvage_episode(file: BatchFile, row: Mapping[str, Any]) -> tuple[Remains | None, list[str]]:
    """With `{}` for each lost step."""
    log, problems = _salvage_log(file, row)
    if log is None:
        return None, problems
    poses = [dict(zip(log.end_effectors, step, strict=True)) for step in zip(*log.end_effectors.values(), strict=True)]
    states = {"qpos": log.qpos, "qvel": log.qvel, "end_effector": poses}
    return Remains(
        log.cameras, log.steps, log.robot, states, {key: log.actions(key) for key in log.stored_actions}
    ), problems


def _salvage_log(file: BatchFile, row: Mapping[str, Any]) -> tuple[Log | None, list[str]]:
    if not file.path.is_file():
        why = f"{file.path} is no longer on disk" if row["downloaded"] else "its package is not downloaded"
        return None, [f"There are no pictures or plots, because {why}."]
    salvage = _Salvage(file, row)
    try:
        with open_batch(file) as batch:
            trajectory = batch.trajectory(row["traj"])
            try:
                return trajectory.log(), []
            except BadEpisode as error:
                return salvage.log(trajectory), salvage.problems or [error.sentence]
    except BadEpisode as error:
        return salvage.videos_alone(), [error.sentence]


class _Salvage:
    def __init__(self, file: BatchFile, row: Mapping[str, Any]) -> None:
        self.file, self.row = file, row
        self.problems: list[str] = []

    def videos_alone(self) -> Log:
        """Without the h5 file, videos are still found by their usual names."""
        row, folder = self.row, self.file.path.parent
        before, after = self.file.video_name(row["traj"], "\0").split("\0")
        on_disk = folder.glob(f"{glob.escape(before)}*{glob.escape(after)}")
        streams = (path.name.removeprefix(before).removesuffix(after) for path in on_disk)
        names = {stream.removesuffix(DEPTH_SUFFIX) for stream in streams}.union(row["cameras"] or ())
        return Log(
            ref=self.file.key(row["traj"]),
            robot=row["robot"],
            steps=row["steps"] or 0,
            scene=Scene(),
            success=row["success"],
            cameras={
                name: _camera(name, lambda stream: folder / self.file.video_name(row["traj"], stream))
                for name in sorted(names)
                if "/" not in name
            },
            qpos=[],
            qvel=[],
            stored_actions={},
            end_effectors={},
        )

    def log(self, trajectory: Trajectory) -> Log:
        group, bare = trajectory.group, self.videos_alone()
        names = self._attempt("obs/sensor_param", lambda: trajectory.camera_names)
        cameras = [self._attempt(name, partial(_camera, name, trajectory.video_path)) for name in names or ()]
        keys = self._attempt("actions", lambda: list(group["actions"].keys()))
        qpos = self._rows(group, "obs/agent/qpos")
        return replace(
            bare,
            steps=bare.steps or len(qpos),
            cameras={camera.name: camera for camera in cameras if camera} or bare.cameras,
            qpos=qpos,
            qvel=self._rows(group, "obs/agent/qvel"),
            stored_actions={key: self._rows(group, f"actions/{key}") for key in keys or ()},
        )

    def _attempt(self, what: str, read: Callable[[], _T]) -> _T | None:
        try:
            with reading(what):
                return read()
        except BadEpisode as error:
            self.problems.append(error.sentence)
            return None

    def _rows(self, group: Any, path: str) -> list[GroupRow]:
        rows = self._attempt(path, lambda: [_parse(row.tobytes()) for row in with_rows(bounded(group[path]))[()]]) or []
        if lost := [str(index) for index, row in enumerate(rows) if row is None]:
            listed = ", ".join(lost[:5]) + f" and {len(lost) - 5} more" * (len(lost) > 5)
            self.problems.append(f"{path} cannot be read in row {listed}. Its plot has a gap there.")
        if rows and self.row["steps"] and len(rows) != self.row["steps"]:
            self.problems.append(
                f"{path} has {len(rows)} rows for {self.row['steps']} steps, so it may be out of step."
            )
        return [row or {} for row in rows]


def _camera(name: str, video_path: Callable[[str], Path]) -> Camera:
    depth = video_path(name + DEPTH_SUFFIX)
    return Camera(name, video_path(name), depth_video=depth if depth.is_file() else None)


def _parse(stored: bytes) -> GroupRow | None:
    try:
        row = json.loads(stored.rstrip(b"\0"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
