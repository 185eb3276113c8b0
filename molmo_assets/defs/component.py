"""A recipe as a Dagster Component."""

from pathlib import Path

import dagster as dg

from molmo_assets.defs.definitions import build_definitions


class RecipeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, sensors and schedule of one molmo-assets recipe. Paths start at the folder of defs.yaml."""

    recipe: str
    home: str | None = None
    resource_prefix: str = ""

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        recipe, home = (given and context.path / Path(given).expanduser() for given in (self.recipe, self.home))
        return build_definitions([recipe or ""], home=home, resource_prefix=self.resource_prefix)
