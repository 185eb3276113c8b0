"""The catalog's columns, and parquet files that carry their format version."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from molmo_assets.documents import FORMAT_VERSION
from molmo_assets.episode import category_of
from molmo_assets.files import replacing
from molmo_assets.quality.verdicts import FileVerdicts

_ROWS_PER_GROUP = 65_536


def versioned(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({"format_version": str(FORMAT_VERSION)})


def described(*columns: tuple[str, pa.DataType, str]) -> pa.Schema:
    return versioned(pa.schema(pa.field(name, kind, metadata={"description": about}) for name, kind, about in columns))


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
    """`place` gives the columns that an h5 file does not know: its shard, package, source and path."""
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
                "object": category_of(scene.object_name),
                "receptacle": category_of(scene.receptacle_name),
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


def write_rows(target: Path, rows: Sequence[dict[str, Any]], schema: pa.Schema) -> None:
    write_tables(target, [pa.Table.from_pylist(rows, schema)], schema)


def write_tables(target: Path, tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    with table_writer(target, schema) as writer:
        for table in tables:
            writer.add(table)


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns)


class TableWriter:
    """Gathers small tables into row groups that are worth reading."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._held: list[pa.Table] = []
        self._held_rows = 0

    def add(self, table: pa.Table) -> None:
        self._held.append(table.cast(self._writer.schema))
        self._held_rows += len(table)
        if self._held_rows >= _ROWS_PER_GROUP:
            self.flush()

    def flush(self) -> None:
        if self._held_rows:
            self._writer.write_table(pa.concat_tables(self._held).combine_chunks())
        self._held, self._held_rows = [], 0


@contextmanager
def table_writer(target: Path, schema: pa.Schema) -> Iterator[TableWriter]:
    with (
        replacing(target) as partial,
        pq.ParquetWriter(partial, schema, compression="zstd", write_page_checksum=True) as parquet,
    ):
        writer = TableWriter(parquet)
        yield writer
        writer.flush()
