"""The pipeline as plain functions with receipts. Nothing here knows of Dagster."""
