"""What a user's asset gets when it takes an export or the catalog as an input."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import dagster as dg

from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.catalog_reader import Catalog
from molmo_assets.pipeline.planning import plan, publish_step, states_of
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
        step = publish_step(job, self.export, states_of(plan(job, check_files=False)))
        if not ((receipt := step.receipt()) and step.is_intact()):
            raise dg.Failure(f"{self.recipe.name}/{self.export.name} is missing or out of date. Materialize it first.")
        folders = {split: job.paths.export_folder(self.export, split) for split in receipt.notes["splits"]}
        return PublishedExport(self.export.format, folders, not receipt.counts["shards_missing"])
