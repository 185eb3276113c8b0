"""What the MolmoBot trainer reads: masks, video names, the index and stats."""
