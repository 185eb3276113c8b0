"""EpisodeDataset against LeRobot's loader and against bare decoding, all in LeRobot's environment."""

import json
import subprocess
from pathlib import Path

from benchmarks import data
from benchmarks.lerobot_export import CAMERAS
from benchmarks.measure import Figures

EPISODES = 256


def episode_loader(house: Path, work: Path, lerobot_python: Path) -> Figures:
    if not lerobot_python.exists():
        print("EpisodeDataset is left out: `make conformance` installs LeRobot.")
        return

    def run(script: str, *arguments: object) -> dict[str, float]:
        command = [lerobot_python, Path(__file__).with_name(script), *map(str, arguments), *CAMERAS]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    data.copies(house, work / "houses", EPISODES // data.EPISODES_PER_HOUSE)
    run("lerobot_baseline.py", "write", work / "usual", house)
    ours = run("episode_reading.py", "compare", work)
    theirs, rate = ours["lerobot_per_cpu_s"], ours["samples_per_cpu_s"]
    yield "LeRobot on its own data set: samples a CPU-second", "", theirs
    yield "EpisodeDataset: samples a CPU-second", "", rate
    yield "EpisodeDataset: against LeRobot", ">= 4", rate / theirs
    yield "EpisodeDataset: its cost against bare decoding", "<= 1.6", ours["decoded_per_cpu_s"] / rate
    yield "seconds to the first batch of 64", "", ours["first_batch_s"]
    yield "episodes in a batch of 64", ">= 40", ours["episodes_in_a_batch"]
    yield "least share of a quarter of the episode, in the first batch", "", ours["least_quarter"]
    one, two = (run("episode_reading.py", "workers", work, workers) for workers in (1, 2))
    yield "DataLoader with one worker: samples a second", "", one["samples_per_s"]
    yield "two workers: against one", ">= 1.8", two["samples_per_s"] / one["samples_per_s"]
