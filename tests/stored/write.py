"""Writes a small home with this version, and the repo that it came from: `python -m tests.stored.write`."""

import os
import tarfile
import tempfile
from pathlib import Path

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses
from molmo_assets.io.documents import FORMAT_VERSION
from tests.support.commands import Project
from tests.support.hubs import REPO, FaultyHub
from tests.support.truth import WRIST

SMALL = {"steps": 8, "scale": 0.16}
MOTIONS = (Motion(1, **SMALL), Motion(2, success=False, **SMALL), Motion(3, fault="cut_row", **SMALL))


def anonymous(entry):
    return None if entry.name.endswith("/locks") else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with tempfile.TemporaryDirectory() as folder, LocalExecutor() as executor:
        project = Project(root := Path(folder))
        write_houses(root / "houses", [SampleBatch(FRANKA, "train", 0, 0, "1_of_1", MOTIONS)], executor, Progress())
        for video in (root / "houses").rglob("*.mp4"):
            if WRIST not in video.name:
                video.unlink()
        pack_repo(root / "houses", root / "repo")
        with FaultyHub(REPO, root / "repo") as hub:
            os.environ["HF_ENDPOINT"] = hub.endpoint
            project.bare(executor, "all", cameras=[WRIST], exports=["cosmos", "webdataset", "radym", "lerobot"])
            project.bare(executor, "chosen", cameras=[WRIST], select={"where": "success", "episodes": 1})
        with tarfile.open(Path(__file__).with_name(f"home-{FORMAT_VERSION}.tar.xz"), "w:xz") as archive:
            for name in ("home", "repo"):
                archive.add(root / name, name, filter=anonymous)


if __name__ == "__main__":
    main()
