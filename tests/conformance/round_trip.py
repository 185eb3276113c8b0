"""LeRobot to us to LeRobot gives the same rows, from a folder and from a hub: `round_trip.py LEROBOT_PYTHON [--store]`.

With `--store`, it only records the data sets that `make test` reads.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.demo.hub import LoopbackHub
from tests.support.commands import Project, convert
from tests.support.recorded import ARCHIVE, KINDS

OLDER = "0.3.3"
"""The last LeRobot with version 2.1."""

with tempfile.TemporaryDirectory() as scratch, LocalExecutor() as executor:
    work, python = Path(scratch), Path(sys.argv[1]).absolute()
    theirs, ours = work / "theirs", work / "ours"
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=str(work / "cache"), TQDM_DISABLE="1", SVT_LOG="1")
    os.environ.pop("HF_TOKEN", None)

    def lerobot(script, *arguments, is_old=False):
        more = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(python.parents[1] / "older" / (OLDER * is_old))}
        subprocess.run([python, Path(__file__).with_name(script), *arguments], env=os.environ | more, check=True)

    for kind in KINDS:
        codec = kind.partition("-")[2].replace("av1", "libsvtav1")
        lerobot("record.py", theirs / kind, codec, is_old=kind.startswith("2.1"))
    if "--store" in sys.argv:
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(theirs, ".")
        sys.exit()
    lerobot("rework.py", theirs)

    pairs = {"2.1": [], "3.0": []}
    for name in (*KINDS, "upgraded", "merged", "thinned"):
        version = "2.1" if name.startswith("2.1") else "3.0"
        convert(theirs / name, ours / name, "lerobot", "--source-format", "lerobot", "--version", version)
        with LoopbackHub("me/data", theirs / name) as hub:
            os.environ["HF_ENDPOINT"] = hub.endpoint
            (project := Project(work / "homes" / name)).folder.mkdir(parents=True)
            source = {"repo": hub.repo, "format": "lerobot", "configs": None}
            project.bare(executor, source=source, exports=[{"format": "lerobot", "version": version}])
        (fetched := ours / f"{name}, from a hub").symlink_to(project.export("lerobot"))
        pairs[version] += [theirs / name, ours / name, theirs / name, fetched]
    lerobot("same_rows.py", *pairs["2.1"], is_old=True)
    lerobot("same_rows.py", *pairs["3.0"])
