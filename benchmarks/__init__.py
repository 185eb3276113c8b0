"""Ratios against the usual methods, measured in one run: `make bench`."""
