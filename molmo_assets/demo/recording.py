"""A synthetic batch's h5 file, with the traps of the released ones."""

import base64
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from molmo_assets.demo.motion import Motion
from molmo_assets.digests import fingerprint
from molmo_assets.episode import Floats, Row
from molmo_assets.source.h5 import MASK
from molmo_assets.source.layout import BatchFile

_ROW_BYTES = 2000
_STORED_PICTURE_PX = 480


class SimulatorConfig:
    """Pickles as the simulator's pydantic classes do."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __getstate__(self) -> dict[str, Any]:
        return {"__dict__": self.__dict__}


def write_h5(file: BatchFile, motions: Sequence[Motion], shipped_mask: Sequence[bool] | None = None) -> None:
    file.path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file.path, "w") as h5:
        for traj, motion in enumerate(motions):
            group = h5.create_group(f"traj_{traj}")
            for path, values in (_joints(motion) | _world(motion) | _cameras(motion)).items():
                group.create_dataset(path, data=values, compression="lzf")
            group.create_group("obs/sensor_data")
            group["obs_scene"] = json.dumps(_scene(motion))
            if motion.fault == "cut_row":
                group["obs/agent/qpos"][motion.steps // 2, 40:] = 0
        if shipped_mask is not None:
            h5[MASK] = np.array(shipped_mask, dtype=bool)


def json_rows(rows: Sequence[Any]) -> np.typing.NDArray[np.uint8]:
    texts = np.array([json.dumps(row).encode() for row in rows], dtype=f"S{_ROW_BYTES}")
    return texts.view(np.uint8).reshape(len(rows), _ROW_BYTES)


def _rows(groups: Mapping[str, Floats]) -> list[Row]:
    return [dict(zip(groups, row, strict=True)) for row in zip(*(v.tolist() for v in groups.values()), strict=True)]


def _pose(positions: Floats) -> Floats:
    return np.hstack([positions, np.tile([0.0, 1, 0, 0], (len(positions), 1))])


def _joints(motion: Motion) -> dict[str, Any]:
    def change(values: Floats) -> Floats:
        return np.diff(values, axis=0, prepend=values[:1])

    targets = _rows(motion.targets)
    arms = [group for group in motion.targets if group.endswith("arm")]
    relative = _rows({group: change(values) for group, values in motion.targets.items() if "gripper" not in group})
    standing = {group: [0.0] * width for group, width in motion.rig.joints.items()}
    twist = np.hstack([change(motion.hand), np.zeros((motion.steps, 3))])
    columns = {
        "obs/agent/qpos": _rows(motion.qpos),
        "obs/agent/qvel": _rows({group: change(q) * 1000 / motion.step_ms for group, q in motion.qpos.items()}),
        "actions/commanded_action": [{}, *targets[1:-1], {"done": [1.0]}],
        "actions/joint_pos": [*targets[:-1], {}],
        "actions/joint_pos_rel": [standing, *relative[1:-1], {}],
        "actions/ee_pose": [*_rows(dict.fromkeys(arms, _pose(motion.hand)))[:-1], {}],
        "actions/ee_twist": [*_rows(dict.fromkeys(arms, twist))[:-1], {}],
    }
    return {path: json_rows(rows) for path, rows in columns.items()}


def _world(motion: Motion) -> dict[str, Any]:
    steps = motion.steps
    is_last = np.arange(steps) == steps - 1
    success = (np.arange(steps) >= 0.9 * (steps - 1)) & motion.success
    places = {"obj_start": motion.thing_path[0], "obj_end": motion.bowl, "grasp_pose": motion.thing_path[0]}
    return {
        **{f"obs/extra/{name}": _pose(np.tile(place, (steps, 1))).astype("f4") for name, place in places.items()},
        "obs/extra/tcp_pose": _pose(motion.hand).astype("f4"),
        "obs/extra/robot_base_pose": np.tile(np.array([0, 0, 0, 1, 0, 0, 0], "f4"), (steps, 1)),
        "obs/extra/task_info": json_rows([{"success": flag} for flag in success.tolist()]),
        "obs/extra/policy_phase": motion.is_holding.astype(np.int64),
        "success": success,
        "fail": ~success,
        "terminated": is_last,
        "truncated": np.zeros(steps, dtype=bool),
        "rewards": success.astype("f4"),
    }


def _cameras(motion: Motion) -> dict[str, Any]:
    datasets: dict[str, Any] = {}
    paths = {"pickup_obj": motion.thing_path, "place_receptacle": np.tile(motion.bowl, (motion.steps, 1))}
    points: list[dict[str, dict[str, Any]]] = [{name: {} for name in paths} for _ in range(motion.steps)]
    for camera in motion.rig.cameras:
        lens, poses = motion.lens(camera), motion.poses(camera)
        focal, middle = lens.focal_px(_STORED_PICTURE_PX), _STORED_PICTURE_PX / 2
        intrinsics = np.tile([[focal, 0, middle], [0, focal, middle], [0, 0, 1]], (motion.steps, 1, 1))
        matrices = {
            "intrinsic_cv": intrinsics,
            "cam2world_gl": poses,
            "extrinsic_cv": np.linalg.inv(poses)[:, :3],
        }
        datasets |= {f"obs/sensor_param/{camera}/{name}": value.astype("f4") for name, value in matrices.items()}
        for name, path in paths.items():
            for step, (pose, place) in enumerate(zip(poses, path, strict=True)):
                x, y, depth = (lens.project(pose, place) / [lens.width, lens.height, 1]).round(5).tolist()
                points[step][name][camera] = [[x, y]] if depth > 0 and 0 <= x < 1 and 0 <= y < 1 else []

    # The release has both forms.
    if motion.serial % 2:
        return datasets | {"obs/extra/object_image_points": json_rows(points)}
    for name in paths:
        for camera in motion.rig.cameras:
            seen = [row[name][camera] for row in points]
            padded = [each + [[np.nan, np.nan]] * (10 - len(each)) for each in seen]
            datasets[f"obs/extra/object_image_points/{name}/{camera}/points"] = np.array(padded, "f4")
            datasets[f"obs/extra/object_image_points/{name}/{camera}/num_points"] = np.array([[len(s)] for s in seen])
    return datasets


def _scene(motion: Motion) -> dict[str, Any]:
    thing, bowl = (f"{name}_{(fingerprint(name) * 2)[:32]}_1_0_6" for name in (motion.thing, "bowl"))
    robot = SimulatorConfig(name=motion.rig.name, model=PurePosixPath("robots/model.xml"), home=np.zeros(7))
    return {
        "task_type": "pick_and_place",
        "task_description": f"Pick up the {motion.thing} and put it in the bowl",
        "object_name": thing,
        "place_receptacle_name": bowl,
        "policy_dt_ms": float(motion.step_ms),
        "policy_phases": {"reach": 0, "carry": 1},
        "referral_expressions": {"pickup_name": [[motion.thing, 1.0]], "place_name": [["bowl", 1.0]]},
        "text": f"pick_and_place {thing} {bowl}",
        "frozen_config": base64.b64encode(pickle.dumps(SimulatorConfig(robot_config=robot), 4)).decode(),
    }
