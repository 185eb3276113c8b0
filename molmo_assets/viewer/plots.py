"""State and actions as lines to plot. Nothing is filled in: what a row lacks is a gap."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.keys import ActionKey
from molmo_assets.core.robots import in_vector_order
from molmo_assets.core.vectors import AXES, POSE_AXES, Floats
from molmo_assets.sources.base import Remains, Rows

Plot = dict[str, list[float | None]]
"""One move group: by dimension, the value at each step."""

_FIRST_ACTION: ActionKey = "joint_pos"


@dataclass(frozen=True)
class Series:
    name: str
    plots: list[Plot]


def state_series(episode: Remains) -> list[Series]:
    return _series(episode.robot, episode.states, {"end_effector": POSE_AXES})


def action_series(episode: Remains) -> list[Series]:
    """The value at step t is the action taken from frame t."""
    keys = sorted(episode.actions, key=lambda key: key != _FIRST_ACTION)
    return _series(episode.robot, {key: episode.actions[key] for key in keys}, AXES)


def series_of(name: str, values: NDArray[Any], dimensions: Sequence[str] | None) -> Series:
    """Of an exported (steps, D) array. Dimensions that differ only in their last word share a plot."""
    rows = np.asarray(values, np.float64).reshape(len(values), -1)
    if not dimensions or len(dimensions) != rows.shape[1]:
        dimensions = [f"{name}_{index}" for index in range(rows.shape[1])]
    plots: dict[str, Plot] = {}
    for dimension, line in zip(dimensions, rows.T, strict=True):
        plots.setdefault(dimension.rpartition("_")[0], {})[dimension] = list(map(_plotted, line))
    return Series(name, list(plots.values()))


def _plotted(number: float) -> float | None:
    return float(f"{number:.7g}") if np.isfinite(number) else None


def _series(robot: str, logs: Mapping[str, Rows], axes: Mapping[str, Sequence[str]]) -> list[Series]:
    series = []
    for name, rows in logs.items():
        plots = (_plot(group, rows, axes.get(name, ())) for group in in_vector_order(robot, set().union(*rows)))
        series.append(Series(name, [plot for plot in plots if plot]))
    return [each for each in series if each.plots]


def _plot(group: str, rows: Rows, axes: Sequence[str]) -> Plot:
    """Dimensions have the names that exports give them. A row of an unusual width is a gap too."""
    found = [_numbers(row.get(group, ())) for row in rows]
    widths = Counter(len(numbers) for numbers in found if len(numbers))
    width = widths.most_common(1)[0][0] if widths else 0
    return {
        f"{group}_{axes[index] if len(axes) == width else index}": [
            _plotted(numbers[index]) if len(numbers) == width else None for numbers in found
        ]
        for index in range(width)
    }


def _numbers(value: object) -> Floats:
    try:
        return np.array(value, dtype=np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
