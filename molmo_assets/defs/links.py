"""Links from an asset's page in Dagster to what it made, in the data browser."""

import dagster as dg

from molmo_assets.browser.address import link_to
from molmo_assets.engine.stage import Stage
from molmo_assets.io.home import Home
from molmo_assets.pipeline.table import CATALOG, SELECTION, VALIDATION, export_of
from molmo_assets.recipe.settings import Recipe

_JUDGING = (VALIDATION.name, SELECTION.name, CATALOG.name)


def browser_links(home: Home, recipe: Recipe, stage: Stage, shard: str | None = None) -> dict[str, dg.UrlMetadataValue]:
    if stage.export and not shard:
        return {"browse": dg.MetadataValue.url(link_to(home, export=f"{recipe.name}/{export_of(recipe, stage).name}"))}
    scope = {"recipe": recipe.name} | ({"shard": shard} if shard else {})
    pages = {"browse": scope} | ({"browse_rejected": scope | {"is.valid": "false"}} if stage.name in _JUDGING else {})
    return {name: dg.MetadataValue.url(link_to(home, **parameters)) for name, parameters in pages.items()}
