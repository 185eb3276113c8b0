"""Breaks h5 files in chosen ways."""

import json

import h5py
import numpy as np


def set_row(group, path, index, value):
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    group[path][index] = np.frombuffer(text.ljust(group[path].shape[1], b"\0"), np.uint8)


def get_row(group, path, index):
    return json.loads(group[path][index].tobytes().rstrip(b"\0"))


def replace(group, path, values):
    del group[path]
    group[path] = values


def edit_scene(group, **fields):
    scene = json.loads(group["obs_scene"][()]) | fields
    replace(group, "obs_scene", json.dumps({key: value for key, value in scene.items() if value is not None}))


def edit(stored, root, change):
    with h5py.File(stored.h5(root), "r+") as file:
        change(file[f"traj_{stored.traj}"])
