"""LeRobot's names, paths and column types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from molmo_assets.core.stats import QUANTILES, Summary

STATE, ACTION, IMAGES = "observation.state", "action", "observation.images."
CHUNK = 1000
"""Files, or in v2.1 episodes, in a folder."""
PATHS = {
    "3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
    "2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
}
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
TEXT_FEATURE = {"dtype": "string", "shape": [1], "names": None}


def declared_fps(fps: float) -> int:
    return max(1, round(fps))


def column_of(values: NDArray[Any]) -> pa.Array:
    """LeRobot keeps a feature of shape [1] as a plain column."""
    flat = pa.array(values.ravel())
    return flat if values.size == len(values) else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def vector_feature(names: Sequence[str]) -> dict[str, Any]:
    return {"dtype": "float32", "shape": [len(names)], "names": list(names)}


def features(kind: Mapping[str, Any], pack: Mapping[str, Any]) -> dict[str, Any]:
    if "features" in kind:  # Those of `like`.
        return dict(kind["features"])
    usual = {STATE: vector_feature(kind["state_names"]), ACTION: vector_feature(kind["action_names"])}
    return {
        **pack.get("columns", usual),  # Release 0.2 had no others.
        **pack["videos"],
        "timestamp": {"dtype": "float32", "shape": [1], "names": None},
        **{name: {"dtype": "int64", "shape": [1], "names": None} for name in INDEX_COLUMNS},
    }


def stats_of(summary: Summary, frames: int, *, is_video: bool) -> dict[str, Any]:
    """A video's stats are by channel, in the shape (channels, 1, 1)."""
    report = summary.report(tuple(QUANTILES))
    shape = (-1, 1, 1) if is_video else (-1,)
    values = {stat: np.reshape(report[stat], shape).tolist() for stat in ("min", "max", "mean", "std", *QUANTILES)}
    return values | {"count": [frames]}
