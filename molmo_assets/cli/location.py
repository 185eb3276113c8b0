"""The code location that the UI loads: the home's recipes, or the demo's while it has none."""

from molmo_assets.defs.definitions import standalone_definitions
from molmo_assets.demo.resource import HubWithSample
from molmo_assets.demo.source import DEMO_RECIPE
from molmo_assets.io.home import Home

_home = Home.locate()
defs = standalone_definitions(_home, DEMO_RECIPE, HubWithSample(home=str(_home.root)))
