"""`run` against a hub with 100 ms of latency and a capped link: download beside compute, and the cost of a quota."""

from pathlib import Path

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, command
from benchmarks.scouting import FarHandler
from molmo_assets.demo.hub import Handler
from molmo_assets.demo.packing import pack_repo

_SHARDS, _HOUSES_PER_SHARD = 14, 2


def link_of(bytes_per_s: float) -> type[Handler]:
    return type("Capped", (FarHandler,), {"bytes_per_s": bytes_per_s})


def flow(house: Path, work: Path, _: Path) -> Figures:
    """The link is capped so that the bytes take as long as the same run does without a cap."""
    pack_repo(data.copies(house, work / "houses", _SHARDS * _HOUSES_PER_SHARD), work / "repo", _HOUSES_PER_SHARD)
    recipe = data.write_recipe(work, exports=["cosmos"])
    with serving(work / "repo") as hub:
        compute_s, size = command("run", recipe, "--home", work / "near").wall_s, hub.traffic["shard_bytes"]
    with serving(work / "repo", link_of(size / compute_s)):
        both_s = command("run", recipe, "--home", work / "far").wall_s
    yield "download and compute, each alone: seconds", "", compute_s
    yield "a run with both: time, against either", "<= 1.25", both_s / compute_s
