"""episodes.parquet: each exported episode, with its samples' keys and files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from molmo_assets.formats.base import Finished
from molmo_assets.io.parquet import table_writer
from molmo_assets.pipeline.exporting.derived import Put, derived
from molmo_assets.pipeline.exporting.listed_files import joined
from molmo_assets.pipeline.exporting.results import results_of
from molmo_assets.pipeline.exporting.sections import Section, json_of
from molmo_assets.recipe.settings import Export


@dataclass(frozen=True)
class EpisodeTable:
    export: Export
    split: str
    schema: pa.Schema
    finished: Mapping[str, Finished]
    """By group."""

    def write(self, path: Path, sections: Iterable[Section], indexes: Mapping[str, int]) -> int:
        """Returns how many episodes have another index than in `indexes`."""
        moved = 0
        with table_writer(path, self.schema) as writer:
            for rows in (rows for section in sections for rows in self._kept_rows(section)):
                writer.add(pa.Table.from_batches([rows]))
                for row in rows.select(["episode_id", "episode_index"]).to_pylist() if indexes else ():
                    index = row["episode_index"]
                    moved += index is not None and indexes.get(row["episode_id"], index) != index
        return moved

    def _kept_rows(self, section: Section) -> Iterator[pa.RecordBatch]:
        """They hold while each of the section's packs begins where it did."""
        starts = [
            place_of(pack["facts"], 0)
            for shard in section.shards
            for name, packs in json_of(shard.packs).items()
            if (place_of := self.finished[name].place_of)
            for pack in packs
        ]
        inputs = section.fingerprint, str(self.schema), starts
        kept = derived(Path(f"{section.stem}.rows"), inputs, partial(self._put_rows, section))
        return (pa.ipc.read_record_batch(kept.blob(span).read(), self.schema) for span in kept.facts["spans"])

    def _put_rows(self, section: Section, put: Put) -> dict[str, Any]:
        results = results_of(self.export, self.split, (each.planned for each in section.shards))
        return {"spans": [put(self._rows(result).serialize().to_pybytes()) for result in results]}

    def _rows(self, result: dict[str, Any]) -> pa.RecordBatch:
        places: dict[str, dict[str, Any]] = defaultdict(lambda: {"keys": [], "files": []})
        for name, group in result["groups"].items():
            place_of = self.finished[name].place_of
            for pack in group["packs"]:
                for position, sample in enumerate(pack["samples"], pack.get("piece", {}).get("first", 0)):
                    file, index = place_of(pack["facts"], position) if place_of else (sample["file"], None)
                    place = places[sample["episode_id"]]
                    place["group"], place["episode_index"] = name or ".", index
                    place["keys"].append(sample["key"])
                    place["files"].append(joined(name, file))
        rows = [episode | places[episode_id] for episode_id, episode in result["episodes"].items()]
        return pa.RecordBatch.from_pylist(rows, self.schema)
