"""The demo's sample: each robot and way of logging actions, two parts, depth, and episodes that must be rejected."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.demo.footage import write_videos
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.recording import write_h5
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.sources.packages import split_folder

FRANKA = "FrankaPickAndPlaceOmniCamConfig"
RBY1 = "RBY1PickAndPlaceDataGenConfig"
RBY1_OPEN = "RBY1OpenDataGenConfig"
DOOR = "DoorOpeningDataGenConfig"


@dataclass(frozen=True)
class SampleBatch:
    config: str
    split: str
    part: int
    house: int
    batch: str
    motions: tuple[Motion, ...]
    shipped_mask: tuple[bool, ...] | None = None

    def file(self, root: Path) -> BatchFile:
        house = f"house_{self.house}"
        folder = root / split_folder(self.config, self.part, self.split) / house
        return BatchFile(folder / f"trajectories_batch_{self.batch}.h5", self.config, self.split, self.part, house)

    def scaled(self, scale: float) -> "SampleBatch":
        return replace(self, motions=tuple(replace(motion, scale=scale) for motion in self.motions))


SAMPLE = (
    SampleBatch(FRANKA, "train", 0, 1, "1_of_2", (Motion(1, steps=124), Motion(2, thing="tomato", success=False))),
    SampleBatch(FRANKA, "train", 0, 1, "2_of_2", (Motion(3, steps=55, thing="apple"),)),
    SampleBatch(FRANKA, "train", 0, 7, "1_of_1", (Motion(4, fault="short_video"), Motion(5, steps=58))),
    # The same house, batch and trajectory numbers as in part 0, but other episodes.
    SampleBatch(FRANKA, "train", 1, 7, "1_of_1", (Motion(6, thing="tomato"), Motion(7, fault="cut_row"))),
    SampleBatch(FRANKA, "val", 0, 9, "1_of_1", (Motion(8, thing="apple"),)),
    SampleBatch(
        RBY1,
        "train",
        0,
        2,
        "1_of_1",
        (Motion(9, "rby1", 51, 100), Motion(10, "rby1", 51, 100)),
        (False, True),
    ),
    SampleBatch(RBY1, "train", 1, 2, "1_of_1", (Motion(11, "rby1"), Motion(12, "rby1", fault="damaged_video"))),
    SampleBatch(RBY1_OPEN, "train", 0, 3, "1_of_1", (Motion(13, "rby1", 24, 100, "drawer", task="open"),)),
    SampleBatch(DOOR, "train", 0, 4, "1_of_1", (Motion(14, "rby1", 24, 100, task="door_open"),)),
)
DEMO_SCALE = 0.4


def write_houses(root: Path, batches: Sequence[SampleBatch], executor: Executor, progress: Progress) -> None:
    episodes = [(batch.file(root), traj, motion) for batch in batches for traj, motion in enumerate(batch.motions)]
    for batch in batches:
        write_h5(batch.file(root), batch.motions, batch.shipped_mask)
    progress.begin("generate the sample", len(episodes), "episodes")
    for result in executor.map(_write_videos, episodes):
        if isinstance(result, TaskFailure):
            raise MolmoAssetsError(f"{root}: generating the sample crashed ({result.cause}). Run again.")
        progress.advance()


def write_sample_repo(repo: Path, executor: Executor, progress: Progress, scale: float = DEMO_SCALE) -> None:
    partial = repo.with_name(f".{repo.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    write_houses(partial / "houses", [batch.scaled(scale) for batch in SAMPLE], executor, progress)
    (partial / "houses" / split_folder(FRANKA, 1, "train") / "house_8").mkdir()  # Some packages are empty.
    pack_repo(partial / "houses", partial / "repo")
    (partial / "repo").rename(repo)
    shutil.rmtree(partial)


def _write_videos(task: tuple[BatchFile, int, Motion]) -> None:
    write_videos(*task)
