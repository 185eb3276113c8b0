"""A data set's `meta/` folder: which episodes it has, and where each one's rows and frames lie."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from molmo_assets.core.clips import Stretch
from molmo_assets.core.errors import BadEpisode, Reason, UsageError, is_machine_fault
from molmo_assets.io.lerobot_info import INFO_FILE, Info

TASKS_FILES = {True: "meta/tasks.parquet", False: "meta/tasks.jsonl"}
EPISODES_FILES = {True: "meta/episodes/*/*.parquet", False: "meta/episodes.jsonl"}
"""Both are by `Info.shares_files`."""
EPISODES_PER_SHARD = 100
_LARGEST = 10**11


@dataclass(frozen=True)
class Video:
    path: str
    stretch: Stretch | None = None
    overlaps: int | None = None
    """Another episode that claims some of the same frames."""


@dataclass(frozen=True)
class Placement:
    """Where one episode lies. Paths are below its data set's folder."""

    index: int
    length: int
    rows: str
    videos: dict[str, Video]
    """By camera."""
    row_span: tuple[int, int] | None = None
    """Its first row's number in the whole data set, and that of the row after its last."""

    @property
    def name(self) -> str:
        return f"episode_{self.index:06d}"

    @property
    def paths(self) -> list[str]:
        return [self.rows, *(video.path for video in self.videos.values())]

    @property
    def shard(self) -> int:
        return self.index // EPISODES_PER_SHARD


class Metadata:
    """`label` stands for `root` in errors."""

    def __init__(self, root: Path, label: str) -> None:
        self.root, self._label = root, label
        with reading_metadata(f"{label}/{INFO_FILE}"):
            self.info = info = Info.parse((root / INFO_FILE).read_bytes(), f"{label}/{INFO_FILE}")
        self.tasks_file = TASKS_FILES[info.shares_files]
        self.tasks = read_tasks(root / self.tasks_file, f"{label}/{self.tasks_file}")
        self._video_keys = info.video_keys
        self._columns = self._read_episodes()
        self._overlaps = {key: self._overlaps_in(key) for key in self._video_keys.values() if info.shares_files}

    def __iter__(self) -> Iterator[Placement]:
        return map(self._placement, range(len(self._columns["length"])))

    def with_sizes(self, size_of: Callable[[str], int]) -> Iterator[tuple[Placement, list[int]]]:
        """Each episode with its share of the bytes in each of its `paths`, going by its length."""
        rows = Counter[str]()
        for each in self:
            rows.update(dict.fromkeys(each.paths, max(each.length, 1)))
        sizes = {path: size_of(path) for path in rows}
        return ((each, [sizes[path] * max(each.length, 1) // rows[path] for path in each.paths]) for each in self)

    def episode(self, index: int) -> Placement:
        indexes = self._columns["episode_index"]
        if (place := int(np.searchsorted(indexes, index))) == len(indexes) or indexes[place] != index:
            raise BadEpisode(Reason.SOURCE_UNREADABLE, f"{self._label} no longer lists it.")
        return self._placement(place)

    def _placement(self, place: int) -> Placement:
        info, row = self.info, {name: column[place].item() for name, column in self._columns.items()}
        index = row["episode_index"]

        def path(pattern: str | None, prefix: str, key: str = "") -> str:
            numbers = {name: row.get(f"{prefix}/{name}", 0) for name in ("chunk_index", "file_index")}
            chunk = index // info.chunks_size
            return (pattern or "").format(video_key=key, episode_index=index, episode_chunk=chunk, **numbers)

        def video(key: str) -> Video:
            file = path(info.video_path, f"videos/{key}", key)
            if not info.shares_files:
                return Video(file)
            stretch = Stretch(row[f"videos/{key}/from_timestamp"], row[f"videos/{key}/to_timestamp"])
            return Video(file, stretch, self._overlaps[key].get(index))

        span = (row["dataset_from_index"], row["dataset_to_index"]) if info.shares_files else None
        videos = {name: video(key) for name, key in self._video_keys.items()}
        return Placement(index, row["length"], path(info.data_path, "data"), videos, span)

    def _read_episodes(self) -> dict[str, np.ndarray]:
        """Ordered by episode. A gap in a row becomes -1, which costs that episode alone."""
        names = ["episode_index", "length"]
        if self.info.shares_files:
            names += ["dataset_from_index", "dataset_to_index", "data/chunk_index", "data/file_index"]
            fields = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
            names += [f"videos/{key}/{field}" for key in self._video_keys.values() for field in fields]
        schema = pa.schema([(name, pa.float64() if name.endswith("timestamp") else pa.int64()) for name in names])
        label, tables = f"{self._label}/{EPISODES_FILES[self.info.shares_files]}", []
        for file in sorted(self.root.glob(EPISODES_FILES[self.info.shares_files])):
            with reading_metadata(f"{self._label}/{file.relative_to(self.root)}"):
                tables.append(_read_table(file, schema).select(names).cast(schema))
        if not sum(map(len, tables)):
            raise UsageError(f"{label} lists no episodes. If it is being recorded, wait until that has ended.")
        table = pa.concat_tables(tables).sort_by("episode_index")
        columns = {
            name: np.nan_to_num(pc.fill_null(table[name], -1).to_numpy(), nan=-1).clip(-1, _LARGEST) for name in names
        }
        indexes = columns["episode_index"]
        if (indexes < 0).any() or (np.diff(indexes) == 0).any():
            raise UsageError(f"{label} does not give each episode a number of its own. Mend or restore it.")
        return columns

    def _overlaps_in(self, key: str) -> dict[int, int]:
        fields = ("to_timestamp", "from_timestamp", "file_index", "chunk_index")
        ends, starts, files, chunks = (self._columns[f"videos/{key}/{field}"] for field in fields)
        indexes, found, half_frame_s = self._columns["episode_index"], dict[int, int](), 0.5 / self.info.fps
        # A stretch that does not fit its own rows is wrong for certain, and casts no doubt on its neighbours.
        fits = np.abs(ends - starts - self._columns["length"] / self.info.fps) < half_frame_s
        order = np.lexsort((ends, starts, files, chunks))
        for _, places in groupby(order[fits[order]], lambda place: (chunks[place], files[place])):
            furthest = next(places)
            for place in places:  # noqa: B031 (it goes on from the first)
                if starts[place] < ends[furthest] - half_frame_s:
                    one, other = int(indexes[place]), int(indexes[furthest])
                    found |= {one: other, other: one}
                furthest = place if ends[place] > ends[furthest] else furthest
        return found


def metadata_at(root: Path) -> Metadata:
    """It is read once in a process, and again when a file of it has changed."""
    patterns = (INFO_FILE, *TASKS_FILES.values(), *EPISODES_FILES.values())
    return _metadata_at(root, tuple(stamp_of(file) for pattern in patterns for file in sorted(root.glob(pattern))))


@lru_cache(maxsize=64)
def _metadata_at(root: Path, _stamps: object) -> Metadata:
    return Metadata(root, str(root))


def stamp_of(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_tasks(file: Path, label: str) -> dict[int, str]:
    with reading_metadata(label):
        table = _read_table(file, None)
        # pandas gives this name to an index that has none, as in LeRobot 0.4.
        texts = table["task" if "task" in table.column_names else "__index_level_0__"].to_pylist()
        pairs = zip(table["task_index"].to_pylist(), texts, strict=True)
    return {index: text for index, text in pairs if isinstance(text, str)}


def _read_table(file: Path, schema: pa.Schema | None) -> pa.Table:
    if file.suffix == ".parquet":
        with pq.ParquetFile(file) as parquet:
            return parquet.read(schema and schema.names, use_threads=False)
    # With its type left to be inferred, a task that looks like a date would become one.
    lines = schema or pa.schema([("task_index", pa.int64()), ("task", pa.string())])
    options = pyarrow.json.ParseOptions(explicit_schema=lines, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(file, pyarrow.json.ReadOptions(use_threads=False), options)


@contextmanager
def reading_metadata(label: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{label} does not exist, and a LeRobot data set needs it. Copy the whole data set.") from None
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        if is_machine_fault(error):
            raise
        raise UsageError(
            f"{label} cannot be read ({str(error)[:200]}). A recording that was not finalized leaves it so, "
            "as does a clone without `git lfs pull`. Restore it."
        ) from None
