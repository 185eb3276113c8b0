"""MolmoBot-data, and whatever else Ai2's simulator writes: packages, h5 files and their traps."""
