"""The source pinned to a commit, its shards' packages, and those on disk."""
