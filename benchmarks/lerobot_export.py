"""Our LeRobot export against one that LeRobot wrote itself: to write, and to train on."""

import json
import subprocess
from pathlib import Path

from benchmarks import data
from benchmarks.measure import Figures, command

CAMERAS = ("wrist_camera_zed_mini", "droid_shoulder_light_randomization")


def lerobot_export(house: Path, work: Path, lerobot_python: Path) -> Figures:
    if not lerobot_python.exists():
        print("LeRobot is left out: `make conformance` installs it.")
        return

    def theirs(verb: str, name: str) -> dict[str, float]:
        script = [lerobot_python, Path(__file__).with_name("lerobot_baseline.py"), verb, work / name, house, *CAMERAS]
        done = subprocess.run(script, capture_output=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    def writing_s(name: str, houses: int, *flags: str) -> float:
        folder = data.copies(house, work / f"houses-{houses}", houses)
        arguments = ["--format", "lerobot", "--num-workers", 1, *flags, "--cameras", *CAMERAS]
        return command("convert", folder, work / name, *arguments).cpu_s / (houses * data.EPISODES_PER_HOUSE)

    usual_s = theirs("write", "usual")["cpu_s"]
    yield "LeRobot's own writer: CPU-seconds an episode", "", usual_s
    yield "writing the default: against that", ">= 6", usual_s / writing_s("default", 1)
    yield "writing copied video: against that", ">= 50", usual_s / writing_s("many", 20, "--video", "copy")
    writing_s("copied", 1, "--video", "copy")
    usual, default, copied = (theirs("read", name) for name in ("usual", "default", "copied"))
    rate = usual["samples_per_cpu_s"]
    yield "random reads of LeRobot's own: samples a CPU-second", "", rate
    yield "random reads of the default: against that", ">= 1.1", default["samples_per_cpu_s"] / rate
    yield "random reads of copied video: against that", "", copied["samples_per_cpu_s"] / rate
    yield "PSNR of LeRobot's own, against the source: dB", "", usual["psnr_db"]
    yield "PSNR of the default: dB above that", ">= 0", default["psnr_db"] - usual["psnr_db"]
    yield "size of the default: against LeRobot's own", "<= 1.2", default["bytes"] / usual["bytes"]
    yield "size of copied video: against LeRobot's own", "", copied["bytes"] / usual["bytes"]
