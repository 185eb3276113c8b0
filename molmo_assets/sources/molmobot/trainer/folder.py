"""The MolmoBot trainer's folders, for the pipeline. `status` comes here, so h5py and numpy are imported late."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from molmo_assets.core.keys import Recording
from molmo_assets.sources.molmobot.layout import INDEX_FILE, STATS_FILE, batch_file
from molmo_assets.sources.molmobot.trainer.command import trainer_commands
from molmo_assets.sources.trainers import NativeTrainer, Preparation, Prepared


class Trainer(NativeTrainer):
    index_name, stats_name, suffixes = INDEX_FILE, STATS_FILE, (".h5", ".mp4")

    def prepare(self, task: Preparation) -> Prepared:
        from molmo_assets.sources.molmobot.trainer.preparing import prepare_for_trainer

        return prepare_for_trainer(task)

    def merge(self, folder: Path, shares: Iterable[Mapping[str, Any]]) -> list[str]:
        from molmo_assets.sources.molmobot.trainer.index import merge_shares

        return merge_shares(folder, shares)

    def indexed(self, folder: Path) -> set[tuple[Path, int]]:
        houses = orjson.loads((folder / INDEX_FILE).read_bytes()) if (folder / INDEX_FILE).exists() else {}
        files = ((folder / path, names) for house in houses.values() for path, names in house.items())
        return {(file, int(name.removeprefix("traj_"))) for file, names in files for name in names}

    def mask_problem(self, file: Recording, indexed: set[str]) -> str | None:
        from molmo_assets.sources.molmobot.trainer.index import mask_problem

        return mask_problem(batch_file(file), indexed)

    def commands(self, folders: Sequence[Path]) -> list[str]:
        return trainer_commands(folders)
