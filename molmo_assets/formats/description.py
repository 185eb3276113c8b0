"""What every export says about itself, whatever its format."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.catalog.tables import EPISODES
from molmo_assets.core.names import NameSet
from molmo_assets.io.parquet import described, read_table

EPISODES_FILE = "episodes.parquet"
_ROWS_AT_ONCE, _STEPS_WITHOUT_ACTION = 4096, 2
PER_PIXEL_KEYS = ("depth", "mask", "flow")
"""Only some Cosmos samples have these. A folder's name says which, since the reader pairs tars by position."""

CONVENTIONS = {
    "alignment": "the action at time t is the one taken from frame t; an episode of T frames has T - 2 actions",
    "intrinsics": "in the exported pixels, with the picture's top left corner at (0, 0)",
    "camera_axes": "OpenCV: x right, y down, z forward",
    "units": "metres and radians, and grippers as stored; a depth of 0 means no reading",
    "missing_groups": "a move group without a command has that step's target, or for relative actions does not move",
    "quaternions": "their sign does not jump within an episode",
}

_MEANINGS = {
    "units": (
        r"gripper.*_closure(_|$)|^gripper_position_",
        "joints and poses are as stored, in metres and radians unless the source has others; grippers go from 0, "
        "which is open, to 1, which is closed; a depth of 0 means no reading",
    ),
    "deltas": (
        r"_delta(_|$)",
        "an action with `delta` in its name is the target less the measured position at its own step, and a rotation "
        "is R_target R_hand^T, in the base's frame; the other actions are absolute",
    ),
    "rotations": (r"_r00$", "r00 to r12 are the first two rows of a rotation matrix; the third is their cross product"),
}
"""What the names that transforms and presets give to dimensions stand for."""

_FROM_CATALOG = "episode_id config split part house batch traj shard_id robot instruction success steps fps"
_OWN = described(
    ("filled_rows", pa.int64(), "how many actions lacked a move group"),
    ("episode_index", pa.int64(), "its number, in a format that has them"),
    ("group", pa.string(), "the folder that group_by chose"),
    ("keys", pa.list_(pa.string()), "its samples' keys"),
    ("files", pa.list_(pa.string()), "the file that holds each of those samples"),
)
EXPORTED_EPISODES = pa.schema([*map(EPISODES.field, _FROM_CATALOG.split()), *_OWN], metadata=_OWN.metadata)

TRANSFORMED_EPISODES = EXPORTED_EPISODES.append(EPISODES.field("frames"))
"""For episodes whose number of actions does not follow from `steps`, as CONVENTIONS has it."""
STATED_LENGTHS = {
    "alignment": "the action at time t is the one taken from frame t",
    "frames": "in episodes.parquet, `frames` counts an episode's actions and `steps` its frames, before any stride",
}


def meanings_of(groups: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Conventions that add to CONVENTIONS or replace some. They follow from the names, and so are never stale."""
    names = [name for group in groups for name in (*group["action_names"], *group["state_names"])]
    return {key: text for key, (mark, text) in _MEANINGS.items() if any(re.search(mark, name) for name in names)}


@dataclass(frozen=True)
class ListedEpisodes:
    """A group's rows of episodes.parquet, read a few at a time."""

    path: Path
    group: str
    changed: NameSet | None = None
    """The ids of those whose shard's files need checking. By default, all."""
    settled: NameSet | None = None
    """With `changed`: the paths of the files that `finish` wrote, and that have passed before."""

    def columns(self, *names: str) -> Iterator[pa.RecordBatch]:
        """Of every episode. `frames` may be asked of any table."""
        with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
            stored = sorted({*names, "group", "steps"}.intersection(file.schema_arrow.names))
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=stored, use_threads=False):
                own = batch.filter(pc.equal(batch["group"], self.group))
                frames = own["frames"] if "frames" in stored else pc.subtract(own["steps"], _STEPS_WITHOUT_ACTION)
                yield pa.record_batch({name: frames if name == "frames" else own[name] for name in names})

    def to_check(self) -> Iterator[dict[str, Any]]:
        for batch in self.columns("episode_id", "steps", "frames", "keys", "files"):
            is_changed = self.changed and self.changed.holds(batch["episode_id"].to_pylist())
            yield from (batch.filter(is_changed) if is_changed else batch).to_pylist()

    def are_due(self, batch: pa.RecordBatch) -> pa.Array:
        """Where `finish` numbers episodes: which have changed or moved. It needs `episode_id` and `files`."""
        if not (self.changed and self.settled):
            return pa.repeat(True, len(batch))
        files, folder = pc.list_element(batch["files"], 0).dictionary_encode(), str(self.path.parent)
        have_passed = self.settled.holds([f"{folder}/{name}" for name in files.dictionary.to_pylist()])
        have_moved = pc.invert(pa.array(have_passed, pa.bool_())).take(files.indices)
        have_changed = self.changed.holds(batch["episode_id"].to_pylist())
        return pc.or_(pa.array(have_changed, pa.bool_()), have_moved)

    @cached_property
    def samples_by_file(self) -> Counter[str]:
        """Of every episode."""
        counts = Counter[str]()
        for batch in self.columns("files"):
            found = batch["files"].flatten().value_counts()
            counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        return counts

    def files_to_check(self) -> Iterator[tuple[str, list[tuple[str, dict[str, Any]]]]]:
        """For formats that pack samples: each file with its samples' keys and episodes, as soon as all are met."""
        met = defaultdict(list)
        for episode in self.to_check():
            for key, file in zip(episode["keys"], episode["files"], strict=True):
                met[file].append((key, episode))
                if len(met[file]) == self.samples_by_file[file]:
                    yield file, met.pop(file)


def read_frames(path: Path) -> list[int]:
    column = "frames" if "frames" in pq.read_schema(path).names else "steps"
    return [frames_of({column: count}) for count in read_table(path, [column])[column].to_pylist()]


def frames_of(episode: dict[str, Any]) -> int:
    """Before any stride. The first release did not store it."""
    return int(episode["frames"] if "frames" in episode else episode["steps"] - _STEPS_WITHOUT_ACTION)
