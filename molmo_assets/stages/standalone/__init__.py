"""Commands that work on any folder, with no recipe and no Dagster."""
