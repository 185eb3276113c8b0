"""`valid_trajectory_index.json`: `{house: {h5 path: {"traj_0": steps}}}`, of valid episodes alone."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from molmo_assets.core.errors import BadEpisode
from molmo_assets.core.stats import Summaries
from molmo_assets.io.documents import write_json
from molmo_assets.io.files import replacing
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import INDEX_FILE, STATS_FILE, BatchFile
from molmo_assets.sources.trainers import Lengths


class IndexWriter:
    """Takes files in any order. Entries wait in a temporary file, since each house may stand only once."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._places: dict[str, list[int]] = defaultdict(list)
        self.episodes = 0

    def __enter__(self) -> Self:
        self._entries = tempfile.TemporaryFile()
        return self

    def add(self, house: str, h5_path: str, lengths: Lengths) -> None:
        if lengths:
            self._places[house].append(self._entries.tell())
            self._entries.write(f"{json.dumps(h5_path)}: {json.dumps(lengths)}\n".encode())
            self.episodes += len(lengths)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._entries:
            if error is None:
                self._write()

    def _write(self) -> None:
        with replacing(self._target) as partial, partial.open("w") as index:
            index.write("{")
            for count, (house, places) in enumerate(self._places.items()):
                entries = ",\n    ".join(map(self._entry_at, places))
                index.write(f"{',' if count else ''}\n  {json.dumps(house)}: {{\n    {entries}\n  }}")
            index.write("\n}\n")

    def _entry_at(self, place: int) -> str:
        self._entries.seek(place)
        return self._entries.readline().decode().rstrip("\n")


def merge_shares(folder: Path, shares: Iterable[Mapping[str, Any]]) -> list[str]:
    stats, seen = Summaries(), set[str]()  # Two recipes may see one house in two shards.
    with IndexWriter(folder / INDEX_FILE) as index:
        for share in shares:
            stats.merge(Summaries.from_stored(share["stats"]))
            for house, files in share["index"].items():
                for path, lengths in files.items():
                    index.add(house, path, {} if path in seen else lengths)
                    seen.add(path)
        write_json(folder / STATS_FILE, stats.report())
    return [
        f"{folder / STATS_FILE} leaves out {name}: its width differs between episodes." for name in sorted(stats.ragged)
    ]


def mask_problem(file: BatchFile, indexed: set[str]) -> str | None:
    """None if the file's mask passes exactly those trajectories."""
    try:
        with open_batch(file) as batch:
            mask = batch.mask()
    except BadEpisode as why:
        return why.sentence
    if mask is None or {f"traj_{traj}" for traj in mask.nonzero()[0]} != indexed:
        return f"{file.path}: its mask does not pass just {', '.join(sorted(indexed)) or 'nothing'}."
    return None
