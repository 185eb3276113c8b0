"""Readers that give each picture with the numbers beside it, and the truth that those must match.

To add one, write a function from a `Project` and the export's name to its `Row`s, and name it in READERS.
"""

import io
import json
import re
import tarfile
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from PIL import Image

from molmo_assets import EpisodeDataset
from tests.support import truth
from tests.support.lerobot import Reader
from tests.support.templates import WRIST_KEY
from tests.support.truth import WRIST


@dataclass
class Row:
    picture: np.ndarray
    """Of the wrist camera."""
    state: dict = field(default_factory=dict)
    """By the name of the dimension, as is `action`."""
    action: dict = field(default_factory=dict)


def named(project, name, **vectors):
    """By the names that export.json states."""
    (group,) = project.document(name)["groups"]
    return {kind: dict(zip(group[f"{kind}_names"], values, strict=True)) for kind, values in vectors.items()}


def read_cosmos(project, name):
    for sample in truth.read_cosmos(project.export(name), ("video", "action")):
        # Videos of an uncut episode end with two frames that have no action.
        for picture, action in zip(truth.decode(sample["video"]), np.load(io.BytesIO(sample["action"])), strict=False):
            yield Row(picture, **named(project, name, action=action))


def read_cosmos_annotations(project, name):
    for path in project.export(name).glob("annotation/*.json"):
        stated = json.loads(path.read_text())
        pictures = truth.decode(project.export(name) / stated["videos"][0]["video_path"])
        for picture, pose, gripper in zip(pictures, stated["state"], stated["continuous_gripper_state"], strict=False):
            yield Row(picture, dict(zip(("tcp_x", "tcp_y", "tcp_z"), pose, strict=False), gripper_closure_0=gripper))


def read_radym(project, name):
    for path in project.export(name).glob("action/*.npz"):
        stored, pictures = dict(np.load(path)), truth.decode(project.export(name) / f"views/0/rgb/{path.stem}.mp4")
        for picture, state, action in zip(pictures, stored["state"], stored["action"], strict=False):
            yield Row(picture, **named(project, name, state=state, action=action))


def read_webdataset(project, name):
    for path in project.export(name).glob("*.tar"):
        with tarfile.open(path) as tar:
            members = {each.name.rsplit(".", 2)[0]: tar.extractfile(each).read() for each in tar}
        for member in filter(re.compile(r"\.rgb\.").search, members):
            numbers = np.load(io.BytesIO(members[member.replace(".rgb.", ".lowdim.")]))
            picture = np.asarray(Image.open(io.BytesIO(members[member])))
            yield Row(picture, **named(project, name, state=numbers["state"], action=numbers["action"][0]))


def read_lerobot(project, name):
    data = Reader(project.export(name))
    features = data.info["features"]
    camera = next(key for key in features if "wrist" in key and features[key]["dtype"] == "video")
    keys = {"state": ("observation.state", "joint_position", "gripper_position"), "action": ("action", "actions")}
    for row in data.rows:
        numbers = {
            kind: {
                n: v
                for key in own
                if key in row
                for n, v in zip(features[key]["names"], np.ravel(row[key]), strict=True)
            }
            for kind, own in keys.items()
        }
        yield Row(data.picture(row, camera), **numbers)


def read_without_export(project, name):
    """With the action and the state of the export `lerobot`."""
    settings = project.document("lerobot")["settings"]
    vectors = {key: settings[key] for key in ("action", "state")}
    data = EpisodeDataset(project.home, recipe=project.folder / "mugs.yaml", cameras=WRIST, **vectors)
    for sample in sorted(data, key=lambda sample: sample["step"]):
        state, action = (
            zip(data.state_names, sample["state"][0], strict=True),
            zip(data.action_names, sample["action"][0], strict=True),
        )
        yield Row(sample["images"][WRIST][0], dict(state), dict(action))


@dataclass
class Pairing:
    read: object
    export: dict | None
    """None for a reader that needs no export."""
    follows: tuple = ("action", "state", "frame_stride")
    """Which of the drawn keys its export takes."""
    takes_deltas: bool = True


_WRIST = {"cameras": [WRIST]}
READERS = {
    "cosmos": Pairing(read_cosmos, {"format": "cosmos"} | _WRIST),
    "annotations": Pairing(
        read_cosmos_annotations, {"format": "cosmos", "layout": "action"} | _WRIST, ("frame_stride",)
    ),
    "radym": Pairing(read_radym, {"format": "radym"} | _WRIST),
    "webdataset": Pairing(read_webdataset, {"format": "webdataset", "lowdim": True} | _WRIST),
    "lerobot": Pairing(read_lerobot, {"format": "lerobot"} | _WRIST),
    "openpi": Pairing(
        read_lerobot, {"format": "lerobot", "preset": "openpi", "resize": "56x100"}, ("frame_stride",), False
    ),
    "groot": Pairing(
        read_lerobot, {"format": "lerobot", "preset": "groot", "resize": "56x100"}, ("frame_stride",), False
    ),
    "EpisodeDataset": Pairing(read_without_export, None, ()),
    "like": Pairing(read_lerobot, {"format": "lerobot", "like": "mine", "map": {WRIST_KEY: WRIST}}, (), False),
}


class Truth:
    """What each name of a dimension stands for, worked out from a Franka episode's h5 file."""

    def __init__(self, stored, root):
        self.rows = cache(lambda path: stored.rows(root, path))
        self.hands = stored.array(root, "obs/extra/tcp_pose").astype(float)

    def state(self, step):
        joints = self.rows("obs/agent/qpos")[step]
        return _joints(joints["arm"], joints["gripper"], 0.824033) | _pose(
            "tcp", self.hands[step, :3], _turn(self.hands[step])
        )

    def action(self, step):
        """The simulator logs it with the step that it leads to."""
        target, pose = self.rows("actions/joint_pos")[step + 1], self.rows("actions/ee_pose")[step + 1]["arm"]
        changes = self.rows("actions/joint_pos_rel")[step + 1]["arm"]
        return (
            _joints(target["arm"], target["gripper"], 255)
            | {f"arm_delta_{number}": change for number, change in enumerate(changes)}
            | _pose("arm", pose[:3], _turn(pose))
            | _pose("arm_delta", pose[:3] - self.hands[step, :3], _turn(pose) @ _turn(self.hands[step]).T)
        )


def comparable(numbers):
    """Quaternions become matrices, since q and -q are the same. GR00T's own hand frame has tests of its own."""
    found = {name: value for name, value in numbers.items() if not re.search(r"_q[wxyz]$|^eef_9d_", name)}
    for group in (name.removesuffix("_qw") for name in numbers if name.endswith("_qw")):
        found |= _pose(group, (), _turn([0, 0, 0, *(numbers[f"{group}_q{axis}"] for axis in "wxyz")]))
    return found


def _joints(arm, gripper, closed):
    found = {f"{group}_{number}": value for group in ("arm", "joint_position") for number, value in enumerate(arm)}
    for number, value in enumerate(gripper):
        found[f"gripper_{number}"] = value
        found[f"gripper_closure_{number}"] = found[f"gripper_position_{number}"] = value / closed
    return found


def _turn(pose):
    return truth.pose_matrix(*pose[4:], pose[3], 0, 0, 0)[:3, :3]


def _pose(group, place, turn):
    rotation = {f"{group}_r{row}{column}": turn[row, column] for row in (0, 1) for column in (0, 1, 2)}
    return rotation | {f"{group}_{axis}": value for axis, value in zip("xyz", place, strict=False)}
