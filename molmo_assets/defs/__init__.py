"""Everything that knows of Dagster: assets, resources, the instance, and runs without a server."""
