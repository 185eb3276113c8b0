"""Writes LeRobot exports of marked episodes, and has the real LeRobot read, edit and train on them: `make conformance`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.sample import FRANKA, RBY1, SAMPLE, write_houses
from tests.support.commands import convert
from tests.support.long_set import write_long_set
from tests.support.truth import SHOULDER, WRIST

with tempfile.TemporaryDirectory() as scratch, LocalExecutor() as executor:
    work = Path(scratch)
    write_long_set(work / "long", executor)
    write_houses(work / "sample", [batch.scaled(0.3) for batch in SAMPLE], executor, Progress())
    two = ["--cameras", WRIST, SHOULDER]
    exports = {
        "210-in-one-file": [work / "long", *two, "--samples-per-file", 500, "--video", "copy"],
        "franka-depth-several-files": [work / "sample" / FRANKA, *two, "--depth", "--samples-per-file", 2],
        "franka-transcoded": [work / "sample" / FRANKA, *two, "--resize", "96x192"],
        "rby1-by-fps": [work / "sample" / RBY1, "--group-by", "fps"],
    }
    for name, (source, *flags) in exports.items():
        convert(source, work / "out" / name, "lerobot", *flags)
    train = work / "sample" / FRANKA / "part0/train"
    features = ["--features", "intrinsics", "poses", "end_effector", "phase"]
    for video in ("transcode", "copy"):
        for name, flags in {"": ["--samples-per-file", 2], "-2.1": ["--version", "2.1"], "-one-file": []}.items():
            convert(train, work / "tools" / f"{video}{name}", "lerobot", *two, "--video", video, *features, *flags)
    for preset in ("openpi", "groot"):
        convert(train, work / "tools" / preset, "lerobot", "--preset", preset, *features)
    convert(work / "sample/RBY1OpenDataGenConfig", work / "tools/aligned", "lerobot", "--state", "aligned")

    def lerobot(script, *arguments, version=""):
        """An older version lies in a folder of its own, in front of the newest's libraries."""
        python = Path(sys.argv[1]).absolute()
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(work / "cache")}
        offline |= {
            "WANDB_MODE": "disabled",
            "TQDM_DISABLE": "1",
            "PYTHONPATH": str(python.parents[1] / "older" / version),
        }
        command = [python, Path(__file__).with_name(script), *arguments]
        subprocess.run(command, env=os.environ | offline, cwd=work, check=True)

    tools = work / "tools"
    lerobot(
        "older.py",
        "plain",
        *(tools / name for name in ("transcode-2.1", "copy-2.1", "openpi", "groot")),
        version="0.3.3",
    )
    lerobot("older.py", "streaming", tools / "transcode-one-file", tools / "copy-one-file", version="0.4.4")
    lerobot("tools.py", tools)
    lerobot("read.py", work / "out")
    lerobot("act.py", work / "sample", FRANKA, work / "act")
