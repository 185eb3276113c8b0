"""Finds the data sets in a folder or a repo, and names them."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from molmo_assets.io.lerobot_info import INFO_FILE
from molmo_assets.sources.packages import HELDOUT, SPLITS, natural_order

DEPTH = 3
"""How far below a folder its data sets may lie: an owner, a name and a split."""
_SPLIT_FOLDERS = (*SPLITS, HELDOUT)


def find_data_sets(folder: Path, passing_over: frozenset[Path], depth: int = DEPTH) -> Iterator[Path]:
    if (folder / INFO_FILE).exists():
        yield folder
    elif depth:
        for each in sorted(folder.iterdir(), key=lambda path: natural_order(path.name)):
            if each.is_dir() and not each.name.startswith(".") and each.resolve() not in passing_over:
                yield from find_data_sets(each, passing_over, depth - 1)


def config_and_split(source_name: str, below: PurePath) -> tuple[str, str | None]:
    """Of the data set at that path below its source. There, a folder that is named as a split is one."""
    split = next((part for part in below.parts if part in _SPLIT_FOLDERS), None)
    words = [part for part in below.parts if part != split] or [source_name]
    return re.sub(r"[^\w-]+", "_", "-".join(words)) or "data", split
