"""A folder of houses, or a LeRobot data set, read where it lies."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.io.hub.local_copies import advice_on_packed
from molmo_assets.loaders.episodes.options import RootOptions, checked
from molmo_assets.loaders.episodes.root import Listed, Root, Unlistable, listed_in
from molmo_assets.recipe.settings import SourceSettings
from molmo_assets.sources.base import load_source
from molmo_assets.sources.manifests import choose_splits
from molmo_assets.sources.packages import Package


class FolderRoot(Root):
    """A unit is an episode."""

    def __init__(self, folder: Path, options: RootOptions) -> None:
        format = options.format or ("lerobot" if (folder / "meta/info.json").is_file() else "molmobot")
        self.name = str(folder)
        self.source = source = load_source(folder, checked(SourceSettings, {"folder": folder, "format": format}))
        packages = [
            Package(entry.config or source.name, entry.split, entry.name, 0, 0, 0, 0, entry.part)
            for entry in source.entries(frozenset())
        ]
        if not packages:
            advice = advice_on_packed(folder) or "Give a folder of houses, or a LeRobot data set."
            raise UsageError(f"{folder} holds no {source.sought}. {advice}")
        pairs = choose_splits(
            {(each.config, each.split) for each in packages}, options.config, [options.split], self.name
        )
        files = (file for each in packages if (each.config, each.split) in pairs for file in source.recordings(each))
        self._listed = [*listed_in(source, files, options.where)]
        self.sizes = np.array([each.ticks for each in self._listed], np.int64)
        self.identity = fingerprint(
            [each.ref.id for each in self._listed if isinstance(each, Listed)], self.sizes.tolist()
        )

    def episodes(self, unit: int) -> Sequence[Listed | Unlistable]:
        return [self._listed[unit]]
