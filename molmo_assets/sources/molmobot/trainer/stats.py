"""Statistics of a trajectory, in the form that the MolmoBot trainer reads."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason, suggest
from molmo_assets.core.stats import Summaries, Summary
from molmo_assets.core.vectors import fits_float32
from molmo_assets.sources.molmobot.h5 import Trajectory, bounded, reading
from molmo_assets.sources.molmobot.log import taken_actions
from molmo_assets.sources.molmobot.vectors import by_group

STATS_GROUP = "stats"
DEFAULT_KEYS = ("actions", "obs/agent/qpos")


@dataclass
class TrajectoryStats:
    of_rows: dict[str, dict[str, Summary]] = field(default_factory=dict)
    """For each dataset of JSON rows, by move group."""
    of_arrays: dict[str, Summary] = field(default_factory=dict)

    def moments(self) -> dict[str, dict[str, Any]]:
        of_rows = {path: {name: s.moments() for name, s in groups.items()} for path, groups in self.of_rows.items()}
        return of_rows | {path: summary.moments() for path, summary in self.of_arrays.items()}

    def write(self, group: h5py.Group) -> None:
        for path, moments in self.moments().items():
            if path in self.of_rows:
                group[path] = json.dumps(moments)
            else:
                group.create_group(path).update(moments)

    def add_to(self, total: Summaries) -> None:
        """Hands the summaries over, so call it after `write`."""
        for path, summaries in self.of_rows.items():
            for name, summary in summaries.items():
                total.add(f"{path}/{name}", summary)
        for path, summary in self.of_arrays.items():
            total.add(path, summary)


def trajectory_stats(trajectory: Trajectory, keys: Sequence[str]) -> TrajectoryStats:
    """A key names a dataset, or a group for all the datasets below it."""
    stats = TrajectoryStats()
    for key in keys:
        with reading(key):
            for path, dataset in _datasets(trajectory.group, key.strip("/")):
                if dataset.ndim == 2 and dataset.dtype == np.uint8:
                    stats.of_rows[path] = _of_rows(trajectory, path)
                else:
                    stats.of_arrays[path] = _of_array(dataset, path)
    return stats


def _datasets(trajectory: h5py.Group, path: str) -> Iterator[tuple[str, h5py.Dataset]]:
    if path not in trajectory:
        names: list[str] = []
        trajectory.visit(names.append)
        raise BadEpisode(Reason.STATE_MISSING, f"it has no '{path}'. {suggest(path, names)}")
    if isinstance(found := trajectory[path], h5py.Dataset):
        yield path, found
    else:
        for name in found:
            yield from _datasets(trajectory, f"{path}/{name}")


def _of_rows(trajectory: Trajectory, path: str) -> dict[str, Summary]:
    rows = trajectory.rows(path)
    groups = by_group(taken_actions(rows) if path.startswith("actions/") else rows, path, keep_empty=True)
    return {name: Summary.of(found.values) for name, found in groups.items()}


def _of_array(dataset: h5py.Dataset, path: str) -> Summary:
    if dataset.ndim not in (1, 2) or dataset.dtype.kind not in "fiub" or not dataset.size:
        raise BadEpisode(Reason.ROW_UNREADABLE, f"{path} is neither JSON rows nor a table of numbers.")
    if not fits_float32(values := bounded(dataset)[()]):
        raise BadEpisode(Reason.NOT_FINITE, f"{path} holds a value that is not finite.")
    return Summary.of(values.reshape(len(values), -1))
