"""The catalog's columns."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.catalog.upgrading import row_from_version_1
from molmo_assets.core.robots import UNKNOWN_ROBOT
from molmo_assets.io.parquet import described, read_table
from molmo_assets.sources.packages import HELDOUT
from molmo_assets.validation.verdicts import FileVerdicts

EPISODES_VERSION = 2


EPISODES = described(
    ("episode_id", pa.string(), "16 hex digits, from config, split, part, house, batch and traj"),
    ("config", pa.string(), "the task config"),
    ("split", pa.string(), "train or val"),
    ("part", pa.int64(), "the collection part"),
    ("house", pa.string(), "the house's folder: house_7"),
    ("batch", pa.string(), "the h5 file's batch: 12_of_20"),
    ("traj", pa.int64(), "the trajectory's number in that file"),
    ("shard_id", pa.int64(), "the hub shard"),
    ("robot", pa.string(), "franka, rby1 or unknown"),
    ("task_type", pa.string(), "as stored: pick, pick_and_place, ..."),
    ("instruction", pa.string(), "the task in words"),
    ("object", pa.string(), "the category of the object handled: mug"),
    ("receptacle", pa.string(), "the category of where it is put"),
    ("success", pa.bool_(), "at the last step"),
    ("steps", pa.int64(), "T: frames and states; there are T - 2 actions"),
    ("fps", pa.float64(), "1000 / the step length in ms"),
    ("cameras", pa.list_(pa.string()), "all of the episode's cameras, fetched or not"),
    ("downloaded", pa.bool_(), "whether its videos were fetched; they may have been removed since"),
    ("valid", pa.bool_(), "null until known"),
    ("reason", pa.string(), "the code of the rejection"),
    ("detail", pa.string(), "the rejection in a sentence"),
    ("idle_share", pa.float64(), "the share of steps in which no joint or gripper moves by 0.001 or more"),
    ("max_joint_jump", pa.float64(), "the largest change of a joint in one step, grippers aside"),
    ("path_length", pa.float64(), "metres that the end effectors travel, in the robot's base frame"),
    ("content_hash", pa.string(), "of the joint positions and actions: equal in duplicates"),
    ("source", pa.string(), "the repo or folder"),
    ("package", pa.string(), "the package's path in the manifest"),
    ("h5", pa.string(), "the h5 file, below raw/ or the source folder"),
    ("object_id", pa.string(), "the object's asset, which is the same in every house"),
    ("receptacle_id", pa.string(), "likewise"),
    ("object_phrases", pa.list_(pa.string()), "what instructions may call the object, the likeliest first"),
    ("frames", pa.int64(), "training steps: those that have an action, or all of a clip without actions"),
    ("depth_fault", pa.string(), "why its depth cannot be used; only exports with depth leave it out"),
    version=EPISODES_VERSION,
)

SCOUTED = pa.schema(
    [
        *EPISODES,
        *described(
            ("ordinal", pa.int64(), "its number in the release's list of commercial episodes"),
            ("sightings", pa.string(), "JSON: by object and camera, how many points show in the first frame"),
        ),
    ],
    metadata=EPISODES.metadata,
)

CATALOGUED = EPISODES.append(
    described(("export_split", pa.string(), "the split of the exports that it goes to: heldout, or its own")).field(0)
)
"""The catalog's own table. `export_split` depends on the recipe, so the tables that recipes share lack it."""

PACKAGES = described(
    ("config", pa.string(), "the task config"),
    ("split", pa.string(), "train or val"),
    ("part", pa.int64(), "the collection part"),
    ("path", pa.string(), "unique only within config, split and part"),
    ("shard_id", pa.int64(), "the hub shard"),
    ("offset", pa.int64(), "its first byte in the shard"),
    ("size", pa.int64(), "compressed bytes"),
    ("inflated_size", pa.int64(), "an estimate"),
    ("state", pa.string(), "pending, scouted, downloaded or validated"),
    ("unreadable_files", pa.list_(pa.string()), "a sentence for each h5 file that cannot be opened"),
    ("source", pa.string(), "the repo or folder"),
)


def catalog_files(folder: Path) -> dict[str, Path]:
    return {name: folder / f"{name}.parquet" for name in ("episodes", "packages")}


def episode_rows(verdicts: FileVerdicts, **place: Any) -> Iterator[dict[str, Any]]:
    """`place` gives the columns that a recording does not know: its shard, package, source and path."""
    for verdict in verdicts.episodes:
        key, scene = verdict.key, verdict.scene
        yield (
            place
            | vars(verdict.measures)
            | {
                "episode_id": key.id,
                "config": key.config,
                "split": key.split,
                "part": key.part,
                "house": key.house,
                "batch": key.batch,
                "traj": key.traj,
                "robot": verdict.robot,
                "task_type": scene.task_type,
                "instruction": scene.instruction,
                "object": scene.object,
                "receptacle": scene.receptacle,
                "object_id": scene.object_id,
                "receptacle_id": scene.receptacle_id,
                "object_phrases": scene.object_phrases,
                "frames": verdict.frames,
                "depth_fault": verdict.depth_fault,
                "success": verdict.success,
                "steps": verdict.steps,
                "fps": scene.fps,
                "cameras": verdict.cameras,
                "downloaded": True,
                "valid": verdict.valid,
                "reason": verdict.reason,
                "detail": verdict.detail,
            }
        )


def read_episodes(path: Path) -> pa.Table:
    """A stored table of episodes, with today's columns."""
    table = read_table(path)
    if int(table.schema.metadata[b"format_version"]) >= EPISODES_VERSION:
        return table
    schema = (SCOUTED if "ordinal" in table.column_names else EPISODES).with_metadata(table.schema.metadata)
    return pa.Table.from_pylist(list(map(row_from_version_1, table.to_pylist())), schema)


def read_catalogued(path: Path) -> pa.Table:
    """The catalog's table of episodes, with today's columns. One without `export_split` had nothing held out."""
    table = read_episodes(path)
    return table if "export_split" in table.column_names else with_export_split(table)


def with_export_split(episodes: pa.Table, held_out: Collection[str] = ()) -> pa.Table:
    is_held_out = pc.is_in(episodes["episode_id"], pa.array(list(held_out), pa.string()))
    return episodes.append_column(CATALOGUED.field("export_split"), pc.if_else(is_held_out, HELDOUT, episodes["split"]))


def is_from_an_earlier_release(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException, KeyError, TypeError, ValueError):  # Whoever reads it reports damage.
        return int(pq.read_schema(path).metadata[b"format_version"]) < EPISODES_VERSION
    return False


def lacks_export_split(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException):  # Whoever reads it reports damage.
        return "export_split" not in pq.read_schema(path).names
    return False


def with_robot_named(episodes: pa.Table, name: str | None) -> pa.Table:
    """Recipes share their findings, so `source.robot` is applied to them as they are read."""
    if name is None:
        return episodes
    robots = pc.if_else(pc.equal(episodes["robot"], UNKNOWN_ROBOT), name, episodes["robot"])
    return episodes.set_column(episodes.schema.get_field_index("robot"), EPISODES.field("robot"), robots)
