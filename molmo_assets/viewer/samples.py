"""A sample of an export by its number, as the trainer will get it, and traced back to its source."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.export_file import read_description
from molmo_assets.io.home import Home
from molmo_assets.io.parquet import read_table
from molmo_assets.sources.base import source_class
from molmo_assets.viewer.episode_report import EpisodeReport, SampleFacts
from molmo_assets.viewer.finding import EpisodeQuery, Record, find_episode
from molmo_assets.viewer.lineage import Lineage, trace
from molmo_assets.viewer.mosaic import Mosaic, mosaic_of
from molmo_assets.viewer.sample_reading import READERS, Contents, Stored

_UNREADABLE = (MolmoAssetsError, OSError, ValueError, LookupError, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True)
class DataSet:
    """A split of an export, or one group in it. Each numbers its own samples from 0."""

    split: Path
    document: Record
    group: Record
    episodes: pa.Table

    @classmethod
    def open(cls, folder: Path) -> "DataSet":
        split = next((each for each in (folder, folder.parent) if (each / EPISODES_FILE).is_file()), None)
        if split is None or not (split / EXPORT_FILE).is_file():
            raise UsageError(f"{folder} has no {EPISODES_FILE}. Give --export the folder that your trainer opens.")
        if (document := read_description(split)) is None:
            raise damage_in(split / EXPORT_FILE)
        groups, name = {each["folder"]: each for each in document["groups"]}, "." if split == folder else folder.name
        if not groups:
            raise UsageError(f"{split} is empty, so it has no sample to show.")
        if name not in groups:
            choices = ", ".join(str(split / each) for each in groups)
            raise UsageError(f"{folder} is not one data set with its own numbers. Give --export one of {choices}.")
        try:
            episodes = read_table(split / EPISODES_FILE).filter(pc.field("group") == name)
        except (pa.ArrowException, OSError):
            raise damage_in(split / EPISODES_FILE) from None
        return cls(split, document, groups[name], episodes.sort_by("episode_index"))

    @property
    def folder(self) -> Path:
        return self.split / str(self.group["folder"])

    @property
    def noun(self) -> str:
        return "episode" if self.document["format"] == "lerobot" else "sample"

    def __len__(self) -> int:
        return int(pc.sum(pc.list_value_length(self.episodes["keys"])).as_py() or 0)

    def sample(self, index: int) -> Stored:
        if not 0 <= index < len(self):
            raise UsageError(f"--index: {self.folder} has the {self.noun}s 0 to {len(self) - 1}.")
        ends = np.cumsum(pc.list_value_length(self.episodes["keys"]).to_numpy())
        (episode,) = self.episodes.slice(place := int(np.searchsorted(ends, index, "right")), 1).to_pylist()
        from_end = index - ends[place]
        file = episode["files"][from_end].removeprefix(f"{self.group['folder']}/")
        return Stored(self.folder, self.group, self.document["settings"], episode, episode["keys"][from_end], file)


def report_on_sample(home: Home, data_set: DataSet, index: int, recipe: str | None) -> EpisodeReport:
    stored = data_set.sample(index)
    row, lineage, notes = _traced(home, data_set, stored.episode, recipe)
    contents, mosaic, format = Contents(), Mosaic([], 0, b""), data_set.document["format"]
    if format not in READERS:
        notes.append(f"The files of a {format} export are a plug-in's own, so they cannot be shown.")
    else:
        try:
            mosaic = mosaic_of((contents := READERS[format](stored)).views, contents.steps)
        except _UNREADABLE as error:
            notes.append(
                f"{stored.key} cannot be read from {data_set.folder} ({error}). `molmo-assets verify` names the "
                "damaged files, and running the recipe again mends them."
            )
    rates, stride = data_set.group["fps"], data_set.document["settings"]["frame_stride"]
    exported = {
        "instruction": contents.instruction or row["instruction"],
        "steps": mosaic.steps,
        "fps": rates[0] if len(rates) == 1 else row["fps"] and row["fps"] / stride,
    }
    name = "/".join(data_set.folder.parts[len(data_set.split.parts) - 2 :])
    facts = SampleFacts(f"{data_set.noun.capitalize()} {index:,} of {name}", stored.key, contents.fields)
    wanted = EpisodeQuery(row["episode_id"], stored.key, 0)
    return EpisodeReport(wanted, row | exported, lineage, mosaic, contents.states, contents.actions, notes, facts)


def _traced(home: Home, data_set: DataSet, episode: Record, recipe: str | None) -> tuple[Record, Lineage, list[str]]:
    """The export knows its commit and shard. The byte range is in the home's manifest, if that is of this commit."""
    source = data_set.document["source"]
    origin, commit = source.get("repo") or source["folder"], source.get("commit")
    shard = source_class(source.get("format")).archive(episode) if commit else None
    own = Lineage(origin, commit, shard, None, None, None, None, None, [])
    row = dict.fromkeys(("task_type", "object", "receptacle", "reason", "detail")) | episode | {"valid": True}
    try:
        found = find_episode(home, episode["episode_id"], recipe)
    except MolmoAssetsError as error:
        return row, own, [f"Its package and recording are not known. {error}"]
    lineage, notes = trace(home, found)
    if (lineage.source.lower(), lineage.commit) != (origin.lower(), commit):
        why = f"Its package and byte range are not known, since {home.root} follows another source or commit now."
        return row, replace(own, exports=lineage.exports), [*notes, why]
    return row | {name: found.row[name] for name in ("task_type", "object", "receptacle")}, lineage, notes
