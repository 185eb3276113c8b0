"""What the sample holds, and readers for it that share no code with the product."""

import hashlib
import io
import json
from dataclasses import dataclass

import av
import h5py
import numpy as np
from webdataset.tariterators import tar_file_iterator

from molmo_assets.demo.sample import DOOR, FRANKA, RBY1, RBY1_OPEN, SAMPLE

FRANKA_TRAIN = {1, 2, 3, 5, 6}
"""Serial numbers of the valid episodes."""
FRANKA_VAL = {8}
RBY1_TRAIN = {10, 11}
REJECTED = {4: "frame_count", 7: "row_unreadable", 9: "shipped_mask", 12: "video_damaged"}
LANDMARK = np.array([0.5, 0.0, 0.025, 1.0])
WRIST, SHOULDER = "wrist_camera_zed_mini", "droid_shoulder_light_randomization"
WRIST_PLACE, SHOULDER_PLACE = 4, 0
"""What their frames are marked with."""
ACTION_GROUPS = {
    FRANKA: ["arm", "gripper"],
} | dict.fromkeys((RBY1, RBY1_OPEN, DOOR), ("base", "torso", "left_arm", "right_arm", "left_gripper", "right_gripper"))


@dataclass
class Stored:
    batch: object
    traj: int

    @property
    def motion(self):
        return self.batch.motions[self.traj]

    def h5(self, root):
        return self.batch.file(root).path

    def video(self, root, camera):
        return self.h5(root).with_name(f"episode_{self.traj:08d}_{camera}_batch_{self.batch.batch}.mp4")

    def array(self, root, path):
        with h5py.File(self.h5(root)) as file:
            return file[f"traj_{self.traj}/{path}"][()]

    def rows(self, root, path):
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in self.array(root, path)]

    def actions(self, root):
        """Row t is the stored row t + 1."""
        rows, groups = self.rows(root, "actions/joint_pos"), ACTION_GROUPS[self.batch.config]
        return np.array([np.concatenate([rows[t + 1][group] for group in groups]) for t in range(len(rows) - 2)])

    def is_row(self, row):
        place = (self.batch.config, self.batch.split, self.batch.part, f"house_{self.batch.house}", self.batch.batch)
        return (row["config"], row["split"], row["part"], row["house"], row["batch"], row["traj"]) == (
            *place,
            self.traj,
        )


STORED = {motion.serial: Stored(batch, traj) for batch in SAMPLE for traj, motion in enumerate(batch.motions)}


def serial_of(row):
    return next(serial for serial, stored in STORED.items() if stored.is_row(row))


def read_mark(picture, threshold=128):
    """(serial, camera, step) from a frame's top strip."""
    height, width = picture.shape[:2]
    cells = picture[height // 24, ((np.arange(24) + 0.5) * width / 24).astype(int)]
    bits = "".join("1" if np.mean(cell) > threshold else "0" for cell in cells)
    return int(bits[:10], 2), int(bits[10:14], 2), int(bits[14:], 2)


def read_joint_mark(value):
    """(serial, step) from an arm's first joint."""
    return divmod(round(float(value) * 2**20), 1024)


def decode(video):
    with av.open(io.BytesIO(video) if isinstance(video, bytes) else str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def landmark_pixel(picture):
    """The middle of the green ball, with (0, 0) at the picture's corner; None unless it is seen whole."""
    red, green, blue = picture.astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(green - np.maximum(red, blue) > 70)
    if len(rows) < 12 or rows.min() <= len(picture) // 12 + 1 or rows.max() >= len(picture) - 1:
        return None
    high, wide = np.ptp(rows) + 1, np.ptp(columns) + 1
    is_whole = columns.min() > 0 and columns.max() < picture.shape[1] - 1 and len(rows) > 0.72 * high * wide
    return np.array([columns.mean() + 0.5, rows.mean() + 0.5]) if is_whole else None


def project(point, camera_from_world, fx, fy, cx, cy):
    x, y, z = (camera_from_world @ point)[:3]
    return np.array([fx * x / z + cx, fy * y / z + cy])


def landmark_errors(frames, cameras_from_world, intrinsics):
    """In pixels, for each frame in which the landmark shows whole. There must be some."""
    seen = zip(map(landmark_pixel, frames), cameras_from_world, intrinsics, strict=True)
    errors = [
        np.linalg.norm(project(LANDMARK, pose, *numbers) - pixel) for pixel, pose, numbers in seen if pixel is not None
    ]
    assert len(errors) >= 3
    return errors


def pose_matrix(qx, qy, qz, qw, *translation):
    axis = np.array([qx, qy, qz])
    rotated = [v + 2 * np.cross(axis, np.cross(axis, v) + qw * v) for v in np.eye(3)]
    return np.vstack([np.column_stack([*rotated, translation]), [0, 0, 0, 1]])


def read_cosmos(export, keys=("video", "metas", "camera", "action"), name="wdinfo.json"):
    """As Cosmos does: each key's tar beside the others, paired by position."""
    samples = []
    for path in sorted(export.rglob(name)):
        wdinfo, before = json.loads(path.read_text()), len(samples)
        for tar in wdinfo["data_list"]:
            trees = []
            for key in keys:
                with open(f"{wdinfo['root']}/{key}/{tar}", "rb") as stream:  # noqa: PTH123
                    trees.append([member for member in tar_file_iterator(stream) if member])
            assert 0 < len(trees[0]) <= wdinfo["chunk_size"]
            for members in zip(*trees, strict=True):
                stems = {member["fname"].rpartition(".")[0] for member in members}
                assert len(stems) == 1
                samples.append({"key": stems.pop()} | {k: m["data"] for k, m in zip(keys, members, strict=True)})
        assert len(samples) - before == wdinfo["total_key_count"]
    return samples


def serials_in_cosmos(export):
    actions = (np.load(io.BytesIO(sample["action"])) for sample in read_cosmos(export))
    return {read_joint_mark(action[0, 0 if action.shape[1] == 8 else -16])[0] for action in actions}


def checksums(folder, leave_out=("export.json", "wdinfo.json", "wdinfo_depth.json")):
    """Of every file below the folder, hidden ones too, but not those that state where they are or how they came."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in leave_out)
    files = (path for path in files if ".placed" not in path.parts)
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def metres(stored):
    level = stored[..., 0] * 256.0 + stored[..., 1]
    return np.where(level == 0, 0, 0.05 + (level - 1) / 65534 * 0.5)
