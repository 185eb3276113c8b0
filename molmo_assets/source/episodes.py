"""From a catalog row to its episode, whether that is in an h5 file or is a Radym clip."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from molmo_assets.episode import Episode
from molmo_assets.errors import BadEpisode
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.robots import UNKNOWN_ROBOT
from molmo_assets.source.h5 import open_batch
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.episodes import read_clip
from molmo_assets.source.radym.layout import ClipFile


def file_of_row(raw: Path, layout: str, row: Mapping[str, Any]) -> BatchFile:
    if layout == "radym":
        return ClipFile.at(raw, row["h5"])
    return BatchFile(raw / row["h5"], row["config"], row["split"], row["part"], row["house"])


def read_episode(file: BatchFile, traj: int, cameras: Cameras | None, *, with_points: bool = False) -> Episode:
    """`cameras` are those that were validated. A clip's other views may be broken, so they are not opened."""
    if isinstance(file, ClipFile):
        return read_clip(file.clip, cameras_for(cameras, UNKNOWN_ROBOT))
    with open_batch(file) as batch:
        trajectory = batch.trajectory(traj)
        episode = trajectory.episode()
        if with_points:
            with suppress(BadEpisode):  # Rows that were cut off when stored cost the points, not the episode.
                episode = replace(episode, image_points=trajectory.image_points())
        return episode
