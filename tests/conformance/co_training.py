"""LeRobot records data sets, we export `like` each, and LeRobot merges the two and trains: `make conformance`."""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses
from tests.support.commands import convert
from tests.support.templates import FRONT_KEY, franka_map
from tests.support.truth import SHOULDER

with tempfile.TemporaryDirectory() as scratch, LocalExecutor() as executor:
    work = Path(scratch)

    def lerobot(step):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(work / "cache")}
        quiet = {"WANDB_MODE": "disabled", "TQDM_DISABLE": "1", "SVT_LOG": "1"}
        command = [Path(sys.argv[1]).absolute(), Path(__file__).with_name("merging.py"), step, work / "sets"]
        subprocess.run(command, env=os.environ | offline | quiet, cwd=work, check=True)

    motions = tuple(Motion(serial, steps=16 + serial, scale=0.3) for serial in (1, 2, 3))
    write_houses(work / "houses", [SampleBatch(FRANKA, "train", 0, 1, "1_of_1", motions)], executor, Progress())
    front = {FRONT_KEY: {"from": SHOULDER, "fit": "stretch"}}  # A crop would cut the bar code.
    (work / "map.yaml").write_text(yaml.safe_dump(franka_map(math.degrees(1)) | front))
    lerobot("record")
    for mine in work.glob("sets/*/mine"):
        flags = "--like", mine, "--map", work / "map.yaml", "--samples-per-file", 2
        convert(work / "houses", mine.with_name("ours"), "lerobot", *flags)
    lerobot("merge")
