"""Copies samples from tars into a new one, for the formats whose samples are runs of members with one key."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from molmo_assets.formats.archives import write_tar
from molmo_assets.formats.base import Pack, Part
from molmo_assets.formats.scratch import Blob
from molmo_assets.io.storage import Location
from molmo_assets.io.tars import LocalTar, members


def repack_tars(parts: Sequence[Part], folder: Path, stem: str) -> Pack:
    """A part has one tar in each of its folders."""
    tar, checksums = f"{stem}.tar", {}
    for tree in map(posixpath.dirname, parts[0].files):
        sources = ((part.files[posixpath.join(tree, part.facts["tar"])], part.samples) for part in parts)
        name = posixpath.join(tree, tar)
        checksums[name] = write_tar(folder / name, (member for source in sources for member in _members(*source)))
    files = list(checksums)
    return Pack(files, [files[0]] * sum(len(part.samples) for part in parts), {"tar": tar}, checksums)


def _members(path: Path, samples: range) -> Iterator[tuple[str, Blob]]:
    tar = LocalTar(Location.of(path))
    try:
        by_key = groupby(members(tar), lambda member: member.name.partition(".")[0])
        for _, sample in islice(by_key, samples.start, samples.stop):
            yield from ((name, Blob(str(path), offset, size)) for name, offset, size in sample)
    finally:
        tar.rest()
