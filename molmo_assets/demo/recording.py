"""A synthetic batch's h5 file, with the traps of the released ones."""

import base64
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.vectors import Floats
from molmo_assets.demo.motion import Motion
from molmo_assets.sources.molmobot.h5 import MASK
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.sources.molmobot.log import GroupRow

_ROW_BYTES = 2000
_STORED_PICTURE_PX = 480
_OBJECT_NAMES = ("{category}_{asset}_1_0_6", "obja{category}_{asset}_1_0_4", "obja_{asset}_2_0_0", "pickup/0_0/{asset}")
_RECEPTACLE_NAMES = ("place_receptacle/0_0/Bowl_25", "place_receptacle/1_0/{asset}")
_PHASES = {
    "franka": "unknown gripper-open pregrasp grasp gripper-close lift preplace place retreat go_home",
    "pick_and_place": "pregrasp grasp lift place postplace done",
    "open": "height_selection pregrasp grasp articulate place done",
    "door_open": "NAVIGATE_TO_DOOR REACH_PRE_GRASP REACH_GRASP GRASP_HANDLE OPEN_DOOR RELEASE_HANDLE COMPLETE",
}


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


def _rows(groups: Mapping[str, Floats]) -> list[GroupRow]:
    return [dict(zip(groups, row, strict=True)) for row in zip(*(v.tolist() for v in groups.values()), strict=True)]


def _pose(positions: Floats) -> Floats:
    return np.hstack([positions, np.tile([0.0, 1, 0, 0], (len(positions), 1))])


def _joints(motion: Motion) -> dict[str, Any]:
    qpos, targets = motion.qpos, motion.targets
    # Only a command of the state's own width has a relative form.
    relative = {name: _change(values) for name, values in targets.items() if values.shape == qpos[name].shape}
    standing = {group: [0.0] * width for group, width in motion.rig.joints.items()}
    poses = {group: _target_pose(motion, group) for group in qpos}
    twists = {group: np.hstack([_change(poses[group][:, :3]), np.zeros((motion.steps, 3))]) for group in targets}
    columns = {
        "obs/agent/qpos": _rows(qpos),
        "obs/agent/qvel": _rows({group: _change(q) * 1000 / motion.step_ms for group, q in qpos.items()}),
        "actions/commanded_action": _commands(motion),
        "actions/joint_pos": [*_rows(targets)[:-1], {}],
        "actions/joint_pos_rel": [standing, *_rows(relative)[1:-1], {}],
        "actions/ee_pose": [*_rows(poses)[:-1], {}],
        "actions/ee_twist": [*_rows(twists)[:-1], {}],
    }
    return {path: json_rows(rows) for path, rows in columns.items()}


def _change(values: Floats) -> Floats:
    return np.diff(values, axis=0, prepend=values[:1])


def _target_pose(motion: Motion, group: str) -> Floats:
    """Every move group has one, and a gripper's repeats its arm's."""
    if not group.endswith(("arm", "gripper")):
        return np.tile([0, 0, {"torso": 1.0, "head": 1.4}.get(group, 0.0), 1, 0, 0, 0], (motion.steps, 1))
    # From a torso command of one number, the simulator works out a wrong torso, and so wrong hands.
    return np.add(motion.hand_pose(group), [0.6 * (motion.task == "open"), 0, 0, 0, 0, 0, 0])


def _commands(motion: Motion) -> list[GroupRow]:
    """The policy also names the groups that `joint_pos` lacks: Franka's empty base, and RBY1's head."""
    rows = _rows(motion.qpos | motion.targets)
    if motion.task == "door_open":  # This policy names only what it moves, and rests while it grasps.
        rows = [
            {group: row[group] for group in ("head", "left_gripper", *(() if holds else ("base", "left_arm")))}
            for row, holds in zip(rows, motion.is_holding, strict=True)
        ]
    return [{}, *rows[1:-1], rows[-1] if motion.robot == "franka" else {}]


def _world(motion: Motion) -> dict[str, Any]:
    steps = motion.steps
    is_last = np.arange(steps) == steps - 1
    success = (np.arange(steps) >= 0.9 * (steps - 1)) & motion.success
    if motion.task == "door_open":
        poses = {f"{side}_tcp_pose": motion.hand_pose(side) for side in ("left", "right")}
    else:
        places = {"obj_start": motion.thing_path[0], "obj_end": motion.bowl, "grasp_pose": motion.thing_path[0]}
        poses = {name: _pose(np.tile(place, (steps, 1))) for name, place in places.items()}
        poses["tcp_pose"] = motion.hand_pose("arm" if motion.robot == "franka" else "left_arm")
    return {
        **{f"obs/extra/{name}": pose.astype("f4") for name, pose in poses.items()},
        "obs/extra/robot_base_pose": np.tile(np.array([0, 0, 0, 1, 0, 0, 0], "f4"), (steps, 1)),
        "obs/extra/task_info": json_rows([{"success": flag} for flag in success.tolist()]),
        "obs/extra/policy_phase": np.linspace(motion.robot == "franka", len(_phases(motion)) - 1, steps, dtype=int),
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


def _phases(motion: Motion) -> list[str]:
    return _PHASES["franka" if motion.robot == "franka" else motion.task].split()


def _scene(motion: Motion) -> dict[str, Any]:
    lens = motion.lens(motion.rig.cameras[0])
    config = SimulatorConfig(
        camera_config=SimulatorConfig(img_resolution=(lens.width, lens.height)),
        robot_config=SimulatorConfig(name=motion.rig.name, model=PurePosixPath("robots/model.xml"), home=np.zeros(7)),
    )
    return _task(motion) | {
        "task_type": motion.task,
        "policy_dt_ms": float(motion.step_ms),
        "policy_phases": {name: number for number, name in enumerate(_phases(motion))},
        "frozen_config": base64.b64encode(pickle.dumps(config, 4)).decode(),
    }


def _task(motion: Motion) -> dict[str, Any]:
    if motion.task == "door_open":
        return {"task_description": "Pull the door open", "referral_expressions": {}}
    thing, bowl = (
        forms[(motion.serial - 1) % len(forms)].format(category=category, asset=(fingerprint(category) * 2)[:32])
        for category, forms in ((motion.thing, _OBJECT_NAMES), ("bowl", _RECEPTACLE_NAMES))
    )
    phrases = [[f"red {motion.thing}", 0.9], [motion.thing, 0.07], [f"small {motion.thing} on the floor", 0.03]]
    if motion.task == "open":
        return {
            "task_description": f"Open the {motion.thing}",
            "object_name": thing,
            "referral_expressions": {"pickup_obj_name": phrases},
            "text": f"open {thing}",
        }
    return {
        "task_description": f"Pick up the {motion.thing} and put it in the bowl",
        "object_name": thing,
        "place_receptacle_name": bowl,
        "referral_expressions": {"pickup_name": phrases, "place_name": [["blue bowl", 0.8], ["bowl", 0.2]]},
        "text": f"pick_and_place {thing} {bowl}",
    }
