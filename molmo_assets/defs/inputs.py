"""What a user's asset gets when it takes an export or the catalog as an input."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import dagster as dg

from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.catalog_reader import Catalog
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.recipe.settings import Export, Recipe


@dataclass(frozen=True)
class PublishedExport:
    format: str
    folders: Mapping[str, Path]
    """By split."""
    is_complete: bool
    """Whether it holds every shard of its recipe."""


class RecipeInputs(dg.IOManager):
    """The stages write their own files, so it only loads."""

    def __init__(self, home: Home, recipe: Recipe, export: Export | None) -> None:
        self.home, self.recipe, self.export = home, recipe, export

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        return

    def load_input(self, context: dg.InputContext) -> Catalog | PublishedExport:
        if self.export is None:
            return Catalog(self.home, self.recipe)
        job = Job.load(self.home, self.recipe)
        standing = standing_of(job, self.export)
        if (receipt := standing.receipt) is None:
            name = f"{self.recipe.name}/{self.export.name}"
            raise dg.Failure(f"{name} is missing or out of date: {standing.why_not} Materialize it first.")
        folders = {split: job.paths.export_folder(self.export, split) for split in receipt.notes["splits"]}
        return PublishedExport(self.export.format, folders, not receipt.counts["shards_missing"])
