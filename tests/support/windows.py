"""Reads WebDataset windows with the webdataset library."""

import ast
from collections import defaultdict

import webdataset


def read_windows(folder):
    """Each sample as {label: {(t, cam): bytes}}. A flow's place is a pair of those."""
    samples = []
    for raw in webdataset.WebDataset([str(path) for path in sorted(folder.glob("*.tar"))], shardshuffle=False):
        members, sample = (
            {name: content for name, content in raw.items() if not name.startswith("__")},
            defaultdict(dict),
        )
        for name, content in members.items():
            label, *places, count, _ = name.split(".")
            assert int(count) == len(members)
            sample[label][ast.literal_eval(",".join(places))] = content
        samples.append(dict(sample))
    return samples
