"""The official names: of shards and packages in the repo, and of `<config>/part<k>/<split>/house_N/` on disk."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from molmo_assets.errors import UsageError, require_utf8_folder
from molmo_assets.keys import EpisodeKey
from molmo_assets.source.file_names import escaped

RELEASE = "allenai/molmobot-data"
INDEX_FILE = "valid_trajectory_index.json"
STATS_FILE = "aggregated_stats.json"
DEPTH_SUFFIX = "_depth"

_VIDEO_NAME = re.compile(r"episode_\d+_(?P<camera>.+?)(_depth)?(_batch_\d+_of_\d+)?\.mp4")
SPLITS = ("train", "val", "test")


def split_folder(config: str, part: int, split: str) -> PurePosixPath:
    return PurePosixPath(config, f"part{part}", split)


def shard_key(config: str, split: str, shard_id: int) -> str:
    return f"{config}/{split}/{shard_id:05d}"


def is_batch_file(name: str) -> bool:
    return name.startswith("traj") and name.endswith(".h5")


def camera_of_video(name: str) -> str | None:
    """The camera that a colour or depth video belongs to; None for any other file."""
    match = _VIDEO_NAME.fullmatch(name)
    return match["camera"] if match else None


def is_episode_data(name: str) -> bool:
    """A package's other files, such as logs, may recur in other packages."""
    return is_batch_file(name) or camera_of_video(name) is not None


@dataclass(frozen=True, slots=True)
class Package:
    """A `.tar.zst` of one house. `path` alone does not name it: other parts use the same paths."""

    config: str
    split: str
    path: str
    shard_id: int
    offset: int
    size: int
    inflated_size: int
    """Only an estimate: the tar's size in some rows, the files' in others."""
    part: int

    @property
    def name(self) -> str:
        return f"part{self.part}/{self.path}"

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def folder(self) -> PurePosixPath:
        return split_folder(self.config, self.part, self.split)


def shard_path(config: str, split: str, shard_id: int) -> str:
    return f"{config}/{split}_shards/{shard_id:05d}.tar"


@dataclass(frozen=True)
class BatchFile:
    """An h5 file, and its place in the data set."""

    path: Path
    config: str
    split: str
    part: int
    house: str

    @property
    def label(self) -> str:
        return f"{self.house}/{self.path.name}"

    def about(self, traj: int, sentence: str) -> str:
        return f"{self.label} traj_{traj}: {sentence}"

    @property
    def suffix(self) -> str:
        """What its videos' names end in: `_batch_12_of_20`."""
        return "".join(self.path.stem.partition("_")[1:])

    def key(self, traj: int) -> EpisodeKey:
        batch = self.suffix.removeprefix("_").removeprefix("batch_")
        return EpisodeKey(self.config, self.split, self.part, self.house, batch, traj)

    def video_name(self, traj: int, stream: str) -> str:
        return f"episode_{traj:08d}_{stream}{self.suffix}.mp4"


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts `house_2` before `house_10`."""
    return [(int(piece), "") if piece.isdecimal() else (-1, piece) for piece in re.split(r"(\d+)", name)]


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
