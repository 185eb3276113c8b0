"""Measures each speed target against its baseline, and prints a table of medians."""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import data
from benchmarks.measure import call, command
from molmo_assets.demo.hub import Handler, LoopbackHub, Served
from molmo_assets.demo.motion import RIGS
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA
from molmo_assets.source.layout import RELEASE

Figures = Iterator[tuple[str, str, float]]
"""What was measured, its target, and the figure."""
CAMERAS = RIGS["franka"].cameras
EACH = data.EPISODES_PER_HOUSE


class SlowHandler(Handler):
    """50 ms before each answer, and 5 MB/s on each connection."""

    def do_GET(self) -> None:
        time.sleep(0.05)
        super().do_GET()

    def send_chunk(self, file: Served, chunk: bytes) -> None:
        time.sleep(len(chunk) / 5e6)
        super().send_chunk(file, chunk)


@contextmanager
def serving(repo: Path, handler: type[Handler] = Handler) -> Iterator[str]:
    with LoopbackHub(RELEASE, repo, handler) as hub:
        os.environ["HF_ENDPOINT"] = hub.endpoint
        yield hub.endpoint


def hub(house: Path, work: Path, _: Path) -> Figures:
    pack_repo(data.copies(house, work / "one", 1), work / "one-repo")
    with serving(work / "one-repo") as endpoint:
        usual = call("benchmarks.baselines:official_steps", endpoint, RELEASE, FRANKA)
        ours = call("molmo_assets:stream_steps", alignment="raw")
    yield (
        "stream_steps: steps per CPU-second, against the official example",
        ">= 5",
        (ours.count / ours.cpu_s) / (usual.count / usual.cpu_s),
    )
    yield "stream_steps: peak MB", "<= 400", ours.peak_mb
    yield "the official example: peak MB", "", usual.peak_mb

    pack_repo(data.copies(house, work / "many", 16), work / "many-repo", packages_per_shard=80)
    with serving(work / "many-repo", SlowHandler) as endpoint:
        usual = call("benchmarks.baselines:serial_download", endpoint, RELEASE, FRANKA, work / "theirs")
        ours = command("download", work / "ours", "--all", "-y")
    yield "download: speed, against one package at a time", ">= 5", usual.wall_s / ours.wall_s

    with serving(data.write_full_size_manifests(work / "manifests")):
        # It ends by finding that the disk cannot hold 8.7 TB.
        ours = command("download", work / "everything", "--all", status=1)
    yield "planning a download of 324,497 packages: seconds", "< 5", ours.wall_s
    yield "planning a download of 324,497 packages: peak MB", "< 1000", ours.peak_mb


def validation(house: Path, work: Path, _: Path) -> Figures:
    usual_s = call("benchmarks.baselines:official_verdicts", next(house.glob("*.h5"))).cpu_s / EACH
    yield "the official validator: CPU-seconds an episode", "", usual_s
    for depth, houses, target in (("structure", 40, ">= 12"), ("sampled", 10, ">= 2"), ("full", 10, ">= 1.1")):
        folder = data.copies(house, work / f"houses-{houses}", houses)
        ours = command("validate", folder, "--video-check", depth, "--num-workers", 1, "--dry-run")
        yield f"validate {depth}: against the official validator", target, usual_s / (ours.cpu_s / (houses * EACH))
    two = command("validate", folder, "--video-check", "full", "--num-workers", 2, "--dry-run")
    yield "validate: two workers against one", ">= 1.7", ours.wall_s / two.wall_s


def memory(house: Path, work: Path, _: Path) -> Figures:
    for count in (1000, 10_000):
        ours = command("validate", data.write_tiny_files(work / f"tiny-{count}", count), "--no-video")
        yield f"validate {count:,} files: peak MB", "flat", ours.peak_mb
    long = data.write_long_episode(house, work / "long")
    flags = ["--format", "webdataset", "--buffer", "40s20", "--video-check", "structure"]
    yield (
        "40s20 windows of a 2,200-step episode: peak MB",
        "< 600",
        command("convert", long, work / "out", *flags).peak_mb,
    )


def exports(house: Path, work: Path, lerobot_python: Path) -> Figures:
    def ours_s(houses: int, *flags: object) -> float:
        shutil.rmtree(work / "out", ignore_errors=True)
        folder = data.copies(house, work / f"houses-{houses}", houses)
        return command("convert", folder, work / "out", "--format", *flags, "--num-workers", 1).cpu_s / (houses * EACH)

    usual_s = call("benchmarks.baselines:windows_with_pil", house, CAMERAS, work / "usual.tar").cpu_s / EACH
    yield "webdataset 40s20: against decord and PIL", ">= 4", usual_s / ours_s(3, "webdataset", "--buffer", "40s20")
    usual_s = call("benchmarks.baselines:decode_and_encode", house, CAMERAS, work / "usual.mp4").cpu_s / EACH
    for name in ("cosmos", "radym"):
        yield f"{name}, copied: against decoding and encoding", ">= 30", usual_s / ours_s(20, name)

    if not lerobot_python.exists():
        print("LeRobot is left out: `make conformance` installs it.")
        return
    three = CAMERAS[-3:]
    videos = [house / f"episode_00000000_{camera}_batch_1_of_1.mp4" for camera in three]
    script = [lerobot_python, Path(__file__).with_name("lerobot_baseline.py"), work / "usual", *videos]
    usual_s = float(subprocess.run(script, capture_output=True, check=True).stdout.split()[-1])
    yield "LeRobot's own writer: CPU-seconds an episode", "", usual_s
    yield "lerobot, copied: against LeRobot's writer", ">= 50", usual_s / ours_s(20, "lerobot", "--cameras", *three)
    transcoded_s = ours_s(1, "lerobot", "--video", "transcode", "--cameras", *three)
    yield "lerobot, transcoded: against LeRobot's writer", ">= 6", usual_s / transcoded_s


def main() -> None:
    suites = {suite.__name__: suite for suite in (hub, validation, memory, exports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--house", type=Path, help="keep the generated episodes in this folder, for the next run")
    parser.add_argument("--lerobot-python", type=Path, default=Path(".venv-lerobot/bin/python"))
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", HF_ENDPOINT="http://127.0.0.1:9")

    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        root = options.house or Path(scratch) / "house"
        house = root / data.SPLIT / "house_0" if root.exists() else data.write_house(root)
        # The official scripts need repaired files, and exports are measured apart from validation.
        command("repair", root)
        command("validate", root)
        for name in options.only * options.repeats:
            with tempfile.TemporaryDirectory() as work:
                for what, target, figure in suites[name](house, Path(work), options.lerobot_python):
                    print(f"{what}: {figure:.4g}", flush=True)
                    figures[what, target].append(figure)
    print("\n| what | target | median | range |\n|---|---|---|---|")
    for (what, target), values in figures.items():
        print(f"| {what} | {target} | {statistics.median(values):.4g} | {min(values):.4g} to {max(values):.4g} |")


if __name__ == "__main__":
    main()
