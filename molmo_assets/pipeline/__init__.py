"""The table of stages, and the work of each. Nothing here knows of Dagster."""
