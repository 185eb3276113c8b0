"""`open_catalog`: a home's catalog, for notebooks and for users' own assets."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from molmo_assets.catalog.sql import answering, connection_for
from molmo_assets.catalog.tables import catalog_files, lacks_export_split, read_catalogued
from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, UsageError, suggest
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.io.parquet import write_tables
from molmo_assets.pipeline.indexing.catalog_tables import write_catalog_tables
from molmo_assets.pipeline.planning import plan
from molmo_assets.pipeline.validating import ref_of
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import registered_recipes
from molmo_assets.recipe.settings import Recipe
from molmo_assets.transforms.chain import with_robot


class Catalog:
    """Each call reads the catalog as it is then."""

    def __init__(self, home: Home, recipe: Recipe | None = None) -> None:
        self._home, self._recipe = home, recipe

    def query(self, sql: str) -> pa.Table:
        """One SELECT over the tables `episodes` and `packages`."""
        with catalog_tables(self._home, self._recipe) as tables, connection_for(sql, tables) as connection:
            return connection.sql(sql).to_arrow_table()

    def episodes(self, where: str | None = None) -> Iterator[Episode]:
        """The valid episodes that meet an SQL condition, one at a time and before any transform."""
        sql, jobs = f"SELECT * FROM episodes WHERE valid AND (\n{where or 'true'}\n)", self._jobs()
        with catalog_tables(self._home, self._recipe) as tables, answering(sql, tables) as (names, rows):
            for row in (dict(zip(names, cells, strict=True)) for cells in rows):
                if (job := jobs.get(row["source"])) is None:
                    raise UsageError(
                        f"No recipe of {self._home.root} reads {row['source']} now. Run one, which renews the catalog."
                    )
                try:
                    episode = job.source.episode(ref_of(job, row))
                except BadEpisode as why:
                    remedy = "Run its recipe again, with `keep_raw: true`."
                    raise MolmoAssetsError(
                        f"Episode {row['episode_id']} in {job.store.raw}: {why.sentence} {remedy}"
                    ) from None
                yield with_robot(episode, job.recipe.source.robot)

    def _jobs(self) -> dict[str, Job]:
        """By source."""
        recipes = [self._recipe] if self._recipe else registered_recipes(self._home).recipes
        jobs: dict[str, Job] = {}
        for job in filter(None, (Job.find(self._home, recipe) for recipe in recipes)):
            first = jobs.setdefault(job.store.origin, job)
            if (first.store.id, first.recipe.source.format) != (job.store.id, job.recipe.source.format):
                raise UsageError(
                    f"{self._home.root} holds {job.store.origin} in two forms. Give open_catalog a recipe."
                )
        return jobs


def open_catalog(home: str | os.PathLike[str] | None = None, recipe: str | os.PathLike[str] | None = None) -> Catalog:
    """`recipe` is a name or a file. With it, the catalog holds that recipe's shards, verdicts and columns alone."""
    located = Home.locate(home)
    return Catalog(located, None if recipe is None else find_recipe(located, os.fspath(recipe), "recipe"))


def find_recipe(home: Home, name: str, argument: str) -> Recipe:
    recipes = {recipe.name: recipe for recipe in registered_recipes(home).recipes}
    if name not in recipes and not Path(name).is_file():
        raise UsageError(f"{argument}: {home.root} has no recipe '{name}'. {suggest(name, recipes)}")
    return recipes.get(name) or read_recipe(Path(name))


@contextmanager
def catalog_tables(home: Home, recipe: Recipe | None) -> Iterator[dict[str, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        tables = catalog_files(home.catalog)
        if recipe:
            job = Job.load(home, recipe)
            tables = write_catalog_tables(Path(scratch), [(job, plan(job, check_files=False))], Counter())
        if not all(path.exists() for path in tables.values()):
            raise UsageError(f"{home.root} has no catalog yet. Run a recipe first, or check the home's path.")
        if lacks_export_split(tables["episodes"]):
            episodes, tables["episodes"] = read_catalogued(tables["episodes"]), Path(scratch, "episodes.parquet")
            write_tables(tables["episodes"], [episodes], episodes.schema)
        yield tables
