"""The recipes of a home: the files in its `recipes/` folder, and the originals that those are copies of."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.io.files import write_bytes
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Recipe, identifier

_HEADER = "# Copy (format 1, {mark}) of {original}. Edit that file.\n"
_HEADER_PATTERN = re.compile(r'# Copy \(format 1, (\w+)\) of (".*")\. Edit that file\.\n')
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Registered:
    recipes: list[Recipe]
    broken: dict[str, str]
    """By the stem of each file that cannot be used: why not."""

    @property
    def problems(self) -> list[str]:
        return list(self.broken.values())


def registered_recipes(home: Home) -> Registered:
    """As they were last run, and so as the home's files follow them."""
    return _read_all(home, read_recipe)


def current_recipes(home: Home) -> Registered:
    """As they would be run now: with the edits of their originals."""
    return _read_all(home, read_followed)


def read_followed(path: Path) -> Recipe:
    """The original of a copy, unless it is gone, has become another recipe, or the copy was edited after it."""
    copy = read_recipe(path)
    with suppress(OSError, ValueError):
        text = path.read_text(encoding="utf-8")
        if header := _HEADER_PATTERN.match(text):
            original, is_edited = Path(json.loads(header[2])), header[1] != fingerprint(text[header.end() :])
            if original.stat().st_mtime_ns >= (path.stat().st_mtime_ns if is_edited else 0):
                return followed if (followed := read_recipe(original)).name == copy.name else copy
    return copy


def as_it_is_now(recipe: Recipe) -> Recipe:
    """For a process that outlives edits of the file."""
    return read_followed(recipe.file) if recipe.file else recipe


def file_of(name: str, home: Home) -> Path | None:
    return next((each.file for each in registered_recipes(home).recipes if each.name == name), None)


def register(recipe: Recipe, home: Home) -> None:
    """Makes `recipe` the home's recipe of that name, for the UI and `status`."""
    target = home.recipes / f"{recipe.name}.yaml"
    for other in registered_recipes(home).recipes:
        if identifier(other.name) == identifier(recipe.name) and other.file:
            if other.name != recipe.name:
                raise UsageError(
                    f"{recipe.label}: name: '{recipe.name}' is too like '{other.name}' in {other.file}. "
                    "Use that name, or a more different one."
                )
            target = other.file
    original = recipe.file and recipe.file.absolute()
    if original and (original.parent == home.recipes or (target.exists() and _is_same_file(target, original))):
        return
    # Written from the settings, not copied, so that a relative folder still means the same one.
    keys = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
    if original and original.is_file() and not original.is_relative_to(_PACKAGE):  # Nobody edits the demo's.
        text = _HEADER.format(mark=fingerprint(text), original=json.dumps(str(original))) + text
    write_bytes(target, text.encode())


def _is_same_file(one: Path, other: Path) -> bool:
    return other.exists() and one.samefile(other)


def _read_all(home: Home, read: Callable[[Path], Recipe]) -> Registered:
    recipes: dict[str, Recipe] = {}
    broken = {}
    for path in sorted(home.recipes.glob("[!.]*.y*ml")):
        try:
            recipe = read(path)
        except UsageError as error:
            broken[path.stem] = str(error)
            continue
        first = recipes.setdefault(identifier(recipe.name), recipe)
        if first is not recipe:
            broken[path.stem] = f"{path}: name: '{recipe.name}' is taken by {first.file}. Rename one of them."
    return Registered(list(recipes.values()), broken)
