"""Where episodes come from. Each source has a folder, and only that knows its files."""
