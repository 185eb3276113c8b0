"""The official names: of shards and packages in the repo, and of `<config>/part<k>/<split>/house_N/` on disk."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.errors import UsageError, require_utf8_folder
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.io.file_names import escaped
from molmo_assets.sources.packages import SPLITS, natural_order

RELEASE = "allenai/molmobot-data"
INDEX_FILE = "valid_trajectory_index.json"
STATS_FILE = "aggregated_stats.json"
DEPTH_SUFFIX = "_depth"

_VIDEO_NAME = re.compile(r"episode_\d+_(?P<camera>.+?)(_depth)?(_batch_\d+_of_\d+)?\.mp4")


def is_batch_file(name: str) -> bool:
    return name.startswith("traj") and name.endswith(".h5")


def camera_of_video(name: str) -> str | None:
    """The camera that a colour or depth video belongs to; None for any other file."""
    match = _VIDEO_NAME.fullmatch(name)
    return match["camera"] if match else None


def is_episode_data(name: str) -> bool:
    """A package's other files, such as logs, may recur in other packages."""
    return is_batch_file(name) or camera_of_video(name) is not None


def shard_path(config: str, split: str, shard_id: int) -> str:
    return f"{config}/{split}_shards/{shard_id:05d}.tar"


@dataclass(frozen=True)
class BatchFile(Recording):
    """An h5 file, and its place in the data set."""

    @property
    def label(self) -> str:
        return f"{self.house}/{self.path.name}"

    def about(self, traj: int, sentence: str) -> str:
        return f"{self.label} traj_{traj}: {sentence}"

    @property
    def suffix(self) -> str:
        """What its videos' names end in: `_batch_12_of_20`."""
        return "".join(self.path.stem.partition("_")[1:])

    def key(self, traj: int) -> EpisodeRef:
        batch = self.suffix.removeprefix("_").removeprefix("batch_")
        return EpisodeRef(self.config, self.split, self.part, self.house, batch, traj, self.path)

    def video_name(self, traj: int, stream: str) -> str:
        return f"episode_{traj:08d}_{stream}{self.suffix}.mp4"


def find_batch_files(root: Path, passing_over: frozenset[Path] = frozenset()) -> Iterator[BatchFile]:
    """Every h5 file below `root`, lazily and in a fixed order. Linked folders are followed.

    `passing_over` are resolved folders that are not entered.
    """
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Give a folder that holds houses with h5 files.")
    root = Path(os.path.abspath(root))  # noqa: PTH100 (a linked house keeps the place of its link)
    require_utf8_folder(root)
    return (placed(Path(escaped(str(path))), root) for path in _walk(root, passing_over))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith(".")]
    wanted = [(name, is_folder) for name, is_folder in entries if is_folder or is_batch_file(name)]
    for name, is_folder in sorted(wanted, key=lambda entry: natural_order(entry[0])):
        if is_folder:
            yield from _walk(folder / name, above | {real})
        else:
            yield folder / name


def placed(path: Path, root: Path) -> BatchFile:
    """Reads config, part and split from the path. Outside the official layout, folders stand in for them."""
    house = path.parent
    split = house.parent
    if part := re.fullmatch(r"part(\d+)", split.parent.name):
        return BatchFile(path, split.parent.parent.name, split.name, int(part[1]), house.name)
    holder = split.parent if split.name in SPLITS else split
    below_root = holder.relative_to(root).parts if holder.is_relative_to(root) else ()
    config = re.sub(r"[^\w-]+", "_", "-".join(below_root) or holder.name) or "data"
    return BatchFile(path, config, split.name if split.name in SPLITS else "train", 0, house.name)


def batch_file(file: Recording) -> BatchFile:
    return BatchFile(file.path, file.config, file.split, file.part, file.house)
