"""Reads an h5 file that is known to be sound."""

import io
import json
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from molmo_assets.sources.molmobot.checks import check_rows
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.validation.self_test import blaming


@cache
def require_working_h5() -> None:
    content, row = io.BytesIO(), np.frombuffer(json.dumps({"arm": [0.5]}).encode(), np.uint8)
    with blaming("The reader of h5 files", "h5py"):
        with h5py.File(content, "w") as h5:
            for path in ("actions/joint_pos", "obs/agent/qpos", "obs/agent/qvel"):
                h5.create_dataset(f"traj_0/{path}", data=np.tile(row, (3, 1)), compression="lzf")
            h5["traj_0/obs/sensor_param/camera/cam2world_gl"] = np.tile(np.eye(4), (3, 1, 1))
            h5["traj_0/obs_scene"] = "{}"
        with open_batch(BatchFile(Path("self_test.h5"), "", "", 0, ""), content) as batch:
            check_rows(batch.trajectory(0).log(), min_steps=3)
