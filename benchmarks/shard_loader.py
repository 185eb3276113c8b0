"""ShardDataset against the webdataset library on the same tars, and its memory over ten epochs."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import webdataset

from benchmarks import data
from benchmarks.measure import Figures, call, command
from molmo_assets import ShardDataset
from molmo_assets.demo.motion import RIGS


def ours(export: Path, epochs: int = 1) -> Iterator[Any]:
    return iter(ShardDataset(export, shuffle=100, epochs=epochs))


def stock(export: Path, pickled: bool) -> Iterator[Any]:
    """Its own npz decoder refuses pickles, so an export that has them needs one that does not."""
    handlers = [webdataset.handle_extension("npz", _unpickled)] if pickled else []
    tars = [str(path) for path in sorted(export.glob("*.tar"))]
    return iter(webdataset.WebDataset(tars, shardshuffle=100).shuffle(100).decode(*handlers, "rgb8"))


def _unpickled(content: bytes) -> dict[str, Any]:
    return dict(np.load(io.BytesIO(content), allow_pickle=True))


def shard_loader(house: Path, work: Path, _: Path) -> Figures:
    folder = data.copies(house, work / "houses", 1)
    flags = ["--format", "webdataset", "--buffer", "40s20", "--cameras", *RIGS["franka"].cameras[-2:]]
    for name, more in (("pickled", []), ("lowdim", ["--lowdim"])):
        command("convert", folder, work / name, *flags, *more, "--samples-per-file", 8)
        usual, one = call(f"{__name__}:stock", work / name, not more), call(f"{__name__}:ours", work / name)
        if one.count != usual.count:
            raise RuntimeError(f"ShardDataset gave {one.count} samples, and webdataset {usual.count}.")
        yield f"ShardDataset, {name} windows: samples per CPU-second", "", one.count / one.cpu_s
        yield f"ShardDataset, {name} windows: against webdataset", ">= 1.5", usual.cpu_s / one.cpu_s
    yield "ShardDataset: peak MB in one epoch", "", one.peak_mb
    yield "ShardDataset: peak MB in ten epochs", "flat", call(f"{__name__}:ours", work / "lowdim", 10).peak_mb
