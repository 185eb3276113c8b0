"""Files that are whole or absent, the home, object stores and the hub."""
