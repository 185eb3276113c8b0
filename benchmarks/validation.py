"""`validate` against the official validator, and its memory."""

from pathlib import Path

from benchmarks import data
from benchmarks.data import EPISODES_PER_HOUSE as EACH
from benchmarks.measure import Figures, call, command


def validation(house: Path, work: Path, _: Path) -> Figures:
    usual_s = call("benchmarks.baselines:official_verdicts", next(house.glob("*.h5"))).cpu_s / EACH
    yield "the official validator: CPU-seconds an episode", "", usual_s
    least = call("benchmarks.least:reference_frames", house)
    yield "decoding reference frames alone, against the official validator", "", usual_s / (least.cpu_s / EACH)
    yield "reference frames: their share of all", "", least.count / (data.STEPS * len(list(house.glob("*.mp4"))))
    for depth, houses, target in (("structure", 40, ">= 12"), ("sampled", 8, ">= 2"), ("full", 8, ">= 1.1")):
        folder = data.copies(house, work / f"houses-{houses}", houses)
        ours = command("validate", folder, "--video-check", depth, "--num-workers", 1, "--dry-run")
        yield f"validate {depth}: against the official validator", target, usual_s / (ours.cpu_s / (houses * EACH))
    two = command("validate", folder, "--video-check", "full", "--num-workers", 2, "--dry-run")
    yield "validate: two workers against one", ">= 1.7", ours.wall_s / two.wall_s
