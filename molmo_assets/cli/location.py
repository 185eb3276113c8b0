"""The code location that the UI loads: the home's recipes, or the demo's while it has none."""

from molmo_assets.defs.definitions import standalone_definitions, usable_recipes
from molmo_assets.demo.resource import HubWithSample
from molmo_assets.demo.source import DEMO_RECIPE
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe

_home = Home.locate()
defs = standalone_definitions(
    _home, usable_recipes(_home) or [read_recipe(DEMO_RECIPE)], HubWithSample(home=str(_home.root))
)
