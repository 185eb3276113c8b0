"""MolmoBot's houses as a source."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from molmo_assets.core.episode import Episode, ImagePoints
from molmo_assets.core.errors import BadEpisode
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.io.file_names import escaped, is_escaped
from molmo_assets.recipe.settings import SourceSettings
from molmo_assets.sources.base import Entry, Remains, Source, Terms
from molmo_assets.sources.molmobot.checks import checked_log, describe_file, judge_episode
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import (
    RELEASE,
    BatchFile,
    batch_file,
    find_batch_files,
    is_batch_file,
    shard_path,
)
from molmo_assets.sources.molmobot.salvage import salvage_episode
from molmo_assets.sources.molmobot.scouting import scout_file
from molmo_assets.sources.molmobot.self_test import require_working_h5
from molmo_assets.sources.molmobot.vectors import episode_of
from molmo_assets.sources.packages import NotOffered, Package, natural_order
from molmo_assets.validation.checks import FOR_ANY_RECIPE, Rules
from molmo_assets.validation.verdicts import FileVerdicts, ScoutedFile, Verdict

if TYPE_CHECKING:
    from molmo_assets.sources.repos import Repo

_AI2 = (
    f"Contains information from MolmoBot-data (https://huggingface.co/datasets/{RELEASE}) by the Allen "
    "Institute for AI (Ai2), which is made available under the ODC Attribution License (ODC-BY 1.0)."
)
_PROVISO = f"This export was not made straight from {RELEASE}. As far as its source holds that data:"


class MolmoBot(Source):
    """An entry is a house, and a recording one of its h5 files."""

    offers = frozenset({"actions", "poses", "repo", "visibility", "depth latents"})
    sought = "traj*.h5 files"
    usual_repo = RELEASE

    @classmethod
    def at(cls, folder: Path) -> "MolmoBot":
        return cls(folder, SourceSettings(folder=folder))

    def scan(self) -> Iterator[Entry]:
        places: dict[tuple[str, str, int, str], Path] = {}
        for house, batches in groupby(find_batch_files(self.folder, self._outputs), key=lambda file: file.path.parent):
            file = next(batches)
            other = places.setdefault((file.config, file.split, file.part, file.house), house)
            if other != house:
                raise NotOffered("folder", f"{other} and {house} are the same house. Choose a folder with one of them.")
            files = [] if is_escaped(house) else _episode_files(house)  # Validation names and counts such a house.
            yield Entry(house.relative_to(self.folder).as_posix(), files, file.split, file.config, file.part)

    def read(self, ref: EpisodeRef) -> Episode:
        file = BatchFile(ref.path, ref.config, ref.split, ref.part, ref.house)
        with open_batch(file) as batch:
            return replace(episode_of(batch.trajectory(ref.traj).log()), image_points=partial(_points, file, ref.traj))

    def entries(self, outputs: frozenset[Path]) -> Iterator[Entry]:
        self._outputs = outputs
        return self.scan()

    def episode(self, ref: EpisodeRef) -> Episode:
        return self.read(ref)

    def checked_episode(self, file: Recording, traj: int) -> Episode:
        with open_batch(file := batch_file(file)) as batch:
            log = checked_log(batch.trajectory(traj), FOR_ANY_RECIPE)
        return replace(episode_of(log), image_points=partial(_points, file, traj))

    def recordings(self, package: Package) -> list[Recording]:
        house = self.folder / package.path
        # A house whose name had to be escaped cannot be listed, and counts as one unreadable file.
        found = ["trajectories*.h5"] if is_escaped(house) else [escaped(path.name) for path in house.iterdir()]
        held = sorted(filter(is_batch_file, found), key=natural_order)
        return [BatchFile(house / name, package.config, package.split, package.part, house.name) for name in held]

    def recording(self, row: Mapping[str, Any]) -> BatchFile:
        return batch_file(super().recording(row))

    @property
    def repo(self) -> "Repo[Any]":
        from molmo_assets.sources.molmobot.repo import MolmoBotRepo  # Workers need no client for the hub.

        return MolmoBotRepo()

    @classmethod
    def archive(cls, row: Mapping[str, Any]) -> str | None:
        is_ours = "h5" not in row or (row["h5"] or "").endswith(".h5")  # The catalog does not name a row's format.
        return shard_path(row["config"], row["split"], row["shard_id"]) if is_ours else None

    def is_present(self, package: Package) -> bool:
        return (self.folder / package.path).exists()

    def self_test(self) -> None:
        super().self_test()
        require_working_h5()

    def describe(self, file: Recording, rules: Rules) -> FileVerdicts:
        return describe_file(batch_file(file), rules)

    def judge(self, file: Recording, verdict: Verdict, rules: Rules, *, measured: bool) -> Verdict:
        return judge_episode(batch_file(file), verdict, rules, measured=measured)

    def scout(self, file: Recording) -> ScoutedFile:
        return scout_file(batch_file(file))

    def salvage(self, row: Mapping[str, Any]) -> tuple[Remains | None, list[str]]:
        return salvage_episode(self.recording(row), row)

    def terms(self, repo: str | None, names: Iterable[str]) -> Terms:
        # Only the release's packages are sorted into parts. The simulator writes its houses without.
        if repo or any(re.fullmatch(r"part\d+", (self.folder / name).parent.parent.name) for name in names):
            # It may be a copy of the release, whose licence demands the credit.
            return {"licence": "ODC-BY-1.0, for any MolmoBot-data in it", "credit": f"{_PROVISO} {_AI2}"}
        return super().terms(repo, names)

    def binding_terms(self, repo: str | None) -> Terms | None:
        return {"licence": "ODC-BY-1.0", "credit": _AI2} if repo and repo.lower() == RELEASE else None


def _episode_files(house: Path) -> list[Path]:
    with os.scandir(house) as found:
        return [
            Path(each)
            for each in found
            if each.name.endswith((".h5", ".mp4")) and each.name[0] != "." and each.is_file()
        ]


def _points(file: BatchFile, traj: int) -> list[ImagePoints] | None:
    with suppress(BadEpisode), open_batch(file) as batch:  # Rows that were cut off cost the points, not the episode.
        return batch.trajectory(traj).image_points()
    return None
