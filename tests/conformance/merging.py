"""LeRobot's side of co-training: `merging.py record|merge FOLDER`. It imports nothing of ours."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from marks import mark

KINDS = {"av1-30": ("libsvtav1", 30, 2), "h264-15": ("h264", 15, 2), "h264-10-b-frames": ("h264", 10, 30)}
"""The codec, the frame rate and the distance between keyframes."""
JOINTS = [*(f"joint_{number}.pos" for number in range(7)), "gripper.pos"]
SIZES = {"observation.images.wrist": (108, 192), "observation.images.front": (144, 192)}
top = Path(sys.argv[2])


def joints(serial, step):
    """In degrees, with the first marked as in `demo/marks.py`."""
    return np.float32([*np.degrees([(serial * 1024 + step) / 2**20, *np.sin(step / 3 + np.arange(6))]), 9 * step])


def picture(serial, step, height, width):
    made = np.full((height, width, 3), 9 * step, np.uint8)
    bits = (serial << 14 | step) >> np.arange(24)[::-1] & 1
    made[: height // 12] = 255 * bits[np.arange(width) * 24 // width, None]
    return made


def record(kind):
    codec, fps, keyframe_every = KINDS[kind]
    features = {key: {"dtype": "float32", "shape": (8,), "names": JOINTS} for key in ("action", "observation.state")}
    for key, size in SIZES.items():
        features[key] = {"dtype": "video", "shape": (*size, 3), "names": ["height", "width", "channels"]}
    encoder = RGBEncoderConfig(codec, g=keyframe_every)
    data = LeRobotDataset.create("local/mine", fps, features, top / kind / "mine", "panda", rgb_encoder=encoder)
    for serial in (6, 7):
        for step in range(12):
            frame = {"observation.state": joints(serial, step), "action": joints(serial, step + 1), "task": "Wave."}
            data.add_frame(frame | {key: picture(serial, step, *size) for key, size in SIZES.items()})
        data.save_episode(parallel_encoding=False)
    data.finalize()


def opened(root, backend="torchcodec"):
    return LeRobotDataset("local/data", root=root, video_backend=backend)


def traced(root, backend="torchcodec"):
    """Each row's (serial, step, task). Rows are read at random, so that the decoder jumps between the two kinds."""
    data, seen = opened(root, backend), {}
    for index in random.Random(0).sample(range(len(data)), len(data)):
        row = data[index]
        state, action = (
            divmod(round(np.radians(float(row[key][0])) * 2**20), 1024) for key in ("observation.state", "action")
        )
        assert [action, *(mark(row[key]) for key in SIZES)] == [(state[0], state[1] + 1), state, state], (root, index)
        seen[index] = (*state, row["task"])
    return [seen[index] for index in range(len(data))]


def tool(name, *arguments):
    done = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, check=False)
    assert not done.returncode, done.stderr.decode()[-3000:]


def merge(kind):
    mine, ours, both, again, fewer = (top / kind / name for name in ("mine", "ours", "both", "again", "fewer"))
    theirs, simulated = traced(mine), traced(ours)
    if kind == "av1-30":  # As the manual has it.
        roots = f"--operation.roots=['{mine}', '{ours}']"
        names = "--operation.repo_ids=['local/mine', 'local/sim']"
        tool(
            "lerobot-edit-dataset",
            "--operation.type=merge",
            names,
            roots,
            "--new_repo_id=local/both",
            f"--new_root={both}",
        )
    else:
        merge_datasets([opened(mine), opened(ours)], "local/both", both)
    assert traced(both) == traced(both, "pyav") == theirs + simulated
    merge_datasets([opened(ours), opened(both)], "local/again", again)
    assert traced(again) == simulated + theirs + simulated
    delete_episodes(opened(both), [0], fewer, "local/fewer")
    assert traced(fewer) == theirs[12:] + simulated
    print(
        f"{kind}: {len(theirs)} of LeRobot's rows and {len(simulated)} of ours merge in either order, with their frames"
    )


def train(root):
    small = "--steps=3 --batch_size=2 --num_workers=0 --policy.device=cpu --policy.pretrained_backbone_weights=null"
    flags = f"--policy.type=act --policy.push_to_hub=false --dataset.repo_id=local/both {small}".split()
    tool("lerobot-train", *flags, f"--dataset.root={root}", f"--output_dir={top / 'trained'}")
    assert list(top.glob("trained/checkpoints/*3/*/model.safetensors"))
    print("lerobot-train: 3 steps of ACT on the merged data set")


if __name__ == "__main__":
    for kind in KINDS:
        {"record": record, "merge": merge}[sys.argv[1]](kind)
    if sys.argv[1] == "merge":
        train(top / "av1-30/both")
