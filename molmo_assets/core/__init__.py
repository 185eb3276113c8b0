"""The vocabulary: episodes, vectors, stats and errors."""
