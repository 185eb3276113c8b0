"""What a page looks at: the home's catalog, or one recipe's or shard's own. Each is read again when it changes."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from molmo_assets.browser.index import CatalogIndex
from molmo_assets.catalog.tables import catalog_files
from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.indexing.catalog_tables import write_catalog_tables
from molmo_assets.pipeline.planning import plan, plan_shard
from molmo_assets.recipe.registry import registered_recipes

_T = TypeVar("_T")
_KEPT = 2


class NoCatalog(UsageError):
    pass


@dataclass(frozen=True)
class Scope:
    index: CatalogIndex
    jobs: list[Job]
    """The one recipe, or all of the home's."""
    scratch: "tempfile.TemporaryDirectory[str] | None" = None
    """Holds a recipe's own tables for as long as the scope lives."""


class Scopes:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._lock, self._jobs_lock = threading.Lock(), threading.Lock()
        self._jobs: tuple[object, list[Job]] = None, []
        self._open: dict[tuple[str, str], tuple[object, Scope]] = {}

    def jobs(self) -> list[Job]:
        files = [*self.home.recipes.glob("*.y*ml"), *self.home.state.glob("recipes/*/snapshot.json")]
        with self._jobs_lock:
            if (stamp := _stamp(files)) != self._jobs[0]:
                found = (Job.find(self.home, recipe) for recipe in registered_recipes(self.home).recipes)
                self._jobs = stamp, list(filter(None, found))
            return self._jobs[1]

    def ask(self, recipe: str, shard: str, question: Callable[[Scope], _T]) -> _T:
        """Rows are known by their numbers, so an answer counts only if no run replaced the catalog meanwhile."""
        while True:
            before = self._catalog_stamp()
            answer = question(self.scope(recipe, shard))
            if self._catalog_stamp() == before:
                return answer

    def scope(self, recipe: str = "", shard: str = "") -> Scope:
        with self._lock:
            jobs, tables = self.jobs(), catalog_files(self.home.catalog)
            has_catalog = all(path.is_file() for path in tables.values())
            if recipe and recipe not in (names := [job.recipe.name for job in jobs]):
                raise UsageError(f"{self.home.root} has no recipe '{recipe}' that has run. {suggest(recipe, names)}")
            if shard and not recipe:
                raise UsageError("A shard is one recipe's. Add recipe=NAME to the address, or remove the shard.")
            own = next((job for job in jobs if job.recipe.name == recipe), None)
            if has_catalog and len(jobs) == 1 and not shard:
                own = None  # The home's catalog is this recipe's.
            if not (own or has_catalog):
                raise NoCatalog(f"{self.home.root} has no catalog yet.")
            one = plan_shard(own, own.shard(shard), check_files=False) if own and shard else None
            key = (recipe, shard) if own else ("", "")
            stamp = self._catalog_stamp(), self._jobs[0], one and one.states
            known_at, scope = self._open.pop(key, (None, None))
            if scope is None or known_at != stamp:
                del scope  # So that two versions are never in memory at once.
                if own:
                    scratch = tempfile.TemporaryDirectory(prefix="molmo-assets-")
                    planned = (replace(own, listed=(one.shard,)), [one]) if one else (own, plan(own, check_files=False))
                    tables = write_catalog_tables(Path(scratch.name), [planned], Counter())
                scope = Scope(CatalogIndex(tables), [own], scratch) if own else Scope(CatalogIndex(tables), jobs)
            self._open = dict([*self._open.items(), (key, (stamp, scope))][-_KEPT:])
            return scope

    def _catalog_stamp(self) -> object:
        return _stamp(self.home.catalog.glob("*.parquet"))


def _stamp(files: Iterable[Path]) -> object:
    return {path: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for path in files for stat in [path.stat()]}
