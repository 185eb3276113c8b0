"""A source in which an episode is `<name>.mp4` and `<name>.csv`. A row has a frame's joints, then its targets."""

from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from molmo_assets import Camera, Entry, Episode, EpisodeRef, Scene, Source, Vectors


class CsvSource(Source):
    class Options(BaseModel):
        instruction: str = "move the arm"

    def scan(self) -> Iterator[Entry]:
        for table in sorted(self.folder.glob("*.csv")):
            yield Entry(table.name, [table, table.with_suffix(".mp4")])

    def read(self, ref: EpisodeRef) -> Episode:
        joints, targets = np.hsplit(np.loadtxt(ref.path, delimiter=",", ndmin=2), 2)
        names = tuple(f"arm_{number}" for number in range(joints.shape[1]))
        return Episode(
            ref=ref,
            frames=range(len(joints)),
            cameras={"front": Camera("front", ref.path.with_suffix(".mp4"))},
            states={"joints": Vectors(joints, names)},
            actions={"joint_pos": Vectors(targets, names)},
            scene=Scene(instruction=self.options.instruction),
        )
