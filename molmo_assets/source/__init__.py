"""Where episodes come from: the hub, its packages, and h5 files in the official layout."""
