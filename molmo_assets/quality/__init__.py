"""Checks on episodes, and the files that the MolmoBot trainer reads: masks, index and stats."""
