"""The export formats. They know `Episode`, and nothing of HDF5, receipts or Dagster."""
