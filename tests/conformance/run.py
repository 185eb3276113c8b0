"""Writes LeRobot exports of marked episodes, and has the real LeRobot read them: `make conformance`."""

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
        "210-in-one-file": [work / "long", *two, "--samples-per-file", 500],
        "franka-depth-several-files": [work / "sample" / FRANKA, *two, "--depth", "--samples-per-file", 2],
        "franka-transcoded": [work / "sample" / FRANKA, *two, "--resize", "96x192"],
        "rby1-by-fps": [work / "sample" / RBY1, "--group-by", "fps"],
    }
    for name, (source, *flags) in exports.items():
        convert(source, work / "out" / name, "lerobot", *flags)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(work / "cache")}
    reader = [sys.argv[1], Path(__file__).with_name("read.py"), work / "out"]
    sys.exit(subprocess.run(reader, env=os.environ | offline, check=False).returncode)
