"""`forget`: drops a recipe from a home, and frees what only it holds."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from molmo_assets.catalog.tables import catalog_files
from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.raw_store import RawStore, stores_of
from molmo_assets.io.home import Home
from molmo_assets.pipeline.indexing.catalog import build_catalog
from molmo_assets.pipeline.inspecting.status import abandoned_recipes
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import file_of, registered_recipes
from molmo_assets.sources.trainers import native_trainers


@dataclass(frozen=True)
class Forgetting:
    home: Home
    name: str
    with_exports: bool

    @classmethod
    def find(cls, home: Home, given: str, *, with_exports: bool) -> "Forgetting":
        """`given` is a recipe's name or file."""
        registered = registered_recipes(home)
        names = [*(recipe.name for recipe in registered.recipes), *registered.broken, *abandoned_recipes(home, ())]
        names += [folder.name for folder in (home.root / "exports").glob("[!.]*/") if with_exports]
        name = read_recipe(Path(given)).name if given not in names and Path(given).is_file() else given
        if name not in names:
            raise UsageError(f"{home.root} has no recipe '{name}'. {suggest(name, names)}")
        found = cls(home, name, with_exports)
        for other, path in product(registered.recipes, found.own_paths()):
            if other.name != name and (folder := other.source.folder) and folder.is_relative_to(path.resolve()):
                raise UsageError(f"Recipe {other.name} reads {folder}, which would go. Forget or change it first.")
        return found

    def warnings(self) -> Iterator[str]:
        for recipe in registered_recipes(self.home).recipes:
            if recipe.source.repo and not (self.home.recipe_state(recipe.name) / "snapshot.json").exists():
                yield f"{recipe.name} has no records of its raw files. If it has any, run it first, so that they count."

    @property
    def exports(self) -> Path:
        return self.home.root / "exports" / self.name

    def own_paths(self) -> list[Path]:
        """In the order of their removal. While the state is there, an interrupted `forget` can be given again."""
        home, name = self.home, self.name
        broken = [path for path in home.recipes.glob("*.y*ml") if path.stem == name in registered_recipes(home).broken]
        paths = [file_of(name, home), *broken, home.trainer(name), self.exports if self.with_exports else None]
        paths += [home.state / "surveys" / f"{name}.json", home.recipe_state(name)]
        return [path for path in paths if path and path.exists()]

    def raw_files(self) -> Iterator[Path]:
        for store in stores_of(self.home):
            for key in raw_cache.shards_held_by(store, self.name):
                yield from filter(Path.exists, raw_cache.held_only_by(store, self.name, key))

    def carry_out(self) -> None:
        """The caller has the recipe's run lock."""
        home, paths = self.home, self.own_paths()
        for path in (path for path in paths if path != home.recipe_state(self.name)):
            _remove(path)
        jobs = [job for recipe in registered_recipes(home).recipes if (job := Job.find(home, recipe))]
        for store in stores_of(home):
            self._release(store, {shard.key for job in jobs if job.store.id == store.id for shard in job.listed})
        if jobs:
            build_catalog(jobs[0])
        else:
            for table in catalog_files(home.catalog).values():
                table.unlink(missing_ok=True)
        _remove(home.recipe_state(self.name))

    def _release(self, store: RawStore, in_use: set[str]) -> None:
        names = [name for trainer in native_trainers() for name in (trainer.index_name, trainer.stats_name)]
        for key in raw_cache.shards_held_by(store, self.name):
            with self.home.lock(f"{store.id}/{key}"):
                folders = {path.parents[1] for path in raw_cache.held_only_by(store, self.name, key)}
                for listing in (folder / name for folder in folders for name in names):
                    listing.unlink(missing_ok=True)  # The catalog lists again what other recipes have there.
                if key not in in_use:  # Packages that are fetched anew are then judged anew.
                    _remove(store.state / "verdicts" / key)
                raw_cache.evict(store, self.name, key)
        _remove(store.state / "holds" / self.name)


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
