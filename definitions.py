"""What `dagster dev` loads: the recipes in $MOLMO_ASSETS_HOME (or ./molmo-home), or else the demo's."""

from molmo_assets.cli.location import defs

__all__ = ["defs"]
