"""Writes homes that hold the wrong results of 0.2: `python -m tests.stored.write_uncorrected ITS_MOLMO_ASSETS_COMMAND`."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA, RBY1_OPEN, SampleBatch, write_houses
from tests.stored.write import anonymous
from tests.support.commands import Project
from tests.support.editing import edit_scene, replace, set_row
from tests.support.hubs import REPO, FaultyHub
from tests.support.truth import SHOULDER

SMALL = {"steps": 8, "scale": 0.16}
BATCHES = (
    SampleBatch(FRANKA, "train", 0, 0, "1_of_1", (Motion(1, **SMALL), Motion(4, **SMALL))),
    SampleBatch(FRANKA, "train", 0, 1, "1_of_1", (Motion(5, **SMALL), Motion(9, **SMALL))),
    SampleBatch(FRANKA, "train", 0, 2, "1_of_1", (Motion(13, **SMALL), Motion(17, **SMALL))),
    SampleBatch(FRANKA, "train", 0, 3, "1_of_1", (Motion(3, **SMALL), Motion(7, **SMALL))),
    SampleBatch(RBY1_OPEN, "train", 0, 0, "1_of_1", (Motion(21, "rby1", task="open", steps=8, scale=0.1),)),
)
"""A shard each. House 0 is sound. House 1 has an empty qpos row and house 2 lacks a depth video. House 3 is stretched."""
_FRANKA = {"cameras": [SHOULDER]}
_POSES = {"name": "poses", "format": "cosmos", "action": "ee_pose"}
RECIPES = {
    "kept": {
        "all": _FRANKA | {"exports": ["cosmos", "lerobot", _POSES]},
        "open": {
            "source": {"configs": [RBY1_OPEN]},
            "cameras": ["head_camera"],
            "exports": ["radym", {"name": "relative", "format": "radym", "action": "joint_pos_rel"}],
        },
    },
    "filtered": {"mugs": _FRANKA | {"select": {"where": "object = 'mug' AND house IN ('house_0', 'house_3')"}}},
    "lean": {"sound": _FRANKA | {"source": {"max_shards": 1}, "keep_raw": False}},
    "lean-poses": {"poses": _FRANKA | {"source": {"max_shards": 1}, "keep_raw": False, "exports": [_POSES]}},
}
"""By home."""


def _write_repo(root):
    with LocalExecutor() as executor:
        write_houses(root / "houses", BATCHES, executor, Progress())
    for video in (root / "houses").rglob("*.mp4"):
        if SHOULDER not in video.name and "head_camera" not in video.name:
            video.unlink()
    files = [batch.file(root / "houses").path for batch in BATCHES]
    with h5py.File(files[1], "r+") as h5:
        set_row(h5["traj_1"], "obs/agent/qpos", 4, {})
    with h5py.File(files[2], "r+") as h5:
        h5[f"traj_1/obs/sensor_data/{SHOULDER}_depth"] = np.frombuffer(b"absent_depth.mp4", np.uint8)
    with h5py.File(files[3], "r+") as h5:
        for group in (h5["traj_0"], h5["traj_1"]):
            edit_scene(group, frozen_config=None)
            replace(group, f"obs/sensor_param/{SHOULDER}/intrinsic_cv", [[[60.0, 0, 50], [0, 60, 25], [0, 0, 1]]] * 8)
    pack_repo(root / "houses", root / "repo", packages_per_shard=1)


def main(command):
    with tempfile.TemporaryDirectory() as folder:
        _write_repo(root := Path(folder))
        with FaultyHub(REPO, root / "repo") as hub:
            for home, recipes in RECIPES.items():
                for name, keys in recipes.items():
                    run = [command, "run", Project(root).recipe(name, **keys), "--home", root / home]
                    subprocess.run(run, env=os.environ | {"HF_ENDPOINT": hub.endpoint}, cwd=root, check=True)
                shutil.rmtree(root / home / "dagster")
        with tarfile.open(Path(__file__).with_name("uncorrected-1.tar.xz"), "w:xz") as archive:
            for name in (*RECIPES, "repo"):
                archive.add(root / name, name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
