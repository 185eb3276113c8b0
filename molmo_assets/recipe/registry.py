"""The recipes of a home: the files in its `recipes/` folder."""

from dataclasses import dataclass

import yaml

from molmo_assets.core.errors import UsageError
from molmo_assets.io.files import write_bytes
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Recipe, identifier


@dataclass(frozen=True)
class Registered:
    recipes: list[Recipe]
    problems: list[str]
    """Why each of the other files could not be used."""


def registered_recipes(home: Home) -> Registered:
    recipes: dict[str, Recipe] = {}
    problems = []
    for path in sorted(home.recipes.glob("[!.]*.y*ml")):
        try:
            recipe = read_recipe(path)
        except UsageError as error:
            problems.append(str(error))
            continue
        first = recipes.setdefault(identifier(recipe.name), recipe)
        if first is not recipe:
            problems.append(f"{path}: name: '{recipe.name}' is taken by {first.file}. Rename one of them.")
    return Registered(list(recipes.values()), problems)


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
    if recipe.file and (recipe.file.parent == home.recipes or (target.exists() and target.samefile(recipe.file))):
        return
    # Written from the settings, not copied, so that a relative folder still means the same one.
    keys = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    write_bytes(target, yaml.safe_dump(keys, sort_keys=False, allow_unicode=True).encode())
