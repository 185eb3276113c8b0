"""EpisodeDataset: steps straight from episodes, with no conversion."""
