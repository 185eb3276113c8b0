"""LeRobot's own tools on our exports, in LeRobot's environment: `tools.py FOLDER`."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, recompute_stats, split_dataset
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset
from lerobot.processor.relative_action_processor import to_relative_actions
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from marks import trace

top = Path(sys.argv[1])


def opened(root, backend="torchcodec"):
    return LeRobotDataset("local/export", root=root, video_backend=backend)


def traced(root):
    seen = trace(opened(root))
    assert trace(opened(root, "pyav")) == seen
    return seen


def without(seen, episode):
    starts = [place for place, (_, step) in enumerate(seen) if step == 0] + [len(seen)]
    return seen[: starts[episode]] + seen[starts[episode + 1] :]


def editing(video):
    data, out = opened(top / video), top / f"{video}-edited"
    seen = traced(data.root)
    # Copied video has B-frames, which LeRobot cannot append to video without them.
    merge_datasets([data, data, opened(top / "transcode")], "local/merged", out / "merged")
    assert traced(out / "merged") == seen * 3
    delete_episodes(data, [1], out / "fewer", "local/fewer")
    assert traced(out / "fewer") == without(seen, 1)
    split_dataset(data, {"a": [0], "b": list(range(1, data.num_episodes))}, out)
    assert traced(out / "a") + traced(out / "b") == seen
    convert_dataset("local/old", root=shutil.copytree(top / f"{video}-2.1", out / "upgraded"), push_to_hub=False)
    assert traced(out / "upgraded") == seen
    delete_episodes(opened(out / "upgraded"), [0], out / "upgraded-fewer", "local/fewer")
    assert traced(out / "upgraded-fewer") == without(seen, 0)
    stream = StreamingLeRobotDataset("local/export", root=data.root)
    assert sorted(trace(data, stream)) == sorted(seen)
    print(f"{video}: merge, delete, split, upgrade and streaming keep all {len(seen)} rows with their frames")


def relative_actions():
    data = opened(shutil.copytree(top / "aligned", top / "aligned-relative"))
    names = data.meta.features["action"]["names"]
    rows = [data.hf_dataset[index] for index in range(len(data))]
    actions, states = (torch.stack([row[key] for row in rows]) for key in ("action", "observation.state"))
    arms = ["arm" in name for name in names]
    # The sample's arms reach each target within a step.
    wanted = (actions[1:] - actions[:-1])[:, arms]
    torch.testing.assert_close(to_relative_actions(actions, states, arms)[1:, arms], wanted)
    recompute_stats(data, relative_action=True, chunk_size=4)
    print(f"relative actions: all {sum(arms)} arm columns of RBY1 are taken from their own joints")


def training(name):
    """By the README's command, with a model small enough for a CPU."""
    command = next(line for line in (top / name / "README.md").read_text().splitlines() if line.startswith("DATA="))
    small = "--steps=3 --batch_size=2 --num_workers=0 --policy.device=cpu --policy.pretrained_backbone_weights=null"
    line = f'export PATH="$1:$PATH"; DATA="$2"; {command.partition("; ")[2]} {small} --output_dir="$2-trained"'
    done = subprocess.run(
        ["bash", "-c", line, "-", Path(sys.executable).parent, top / name], capture_output=True, check=False
    )
    assert list(top.glob(f"{name}-trained/checkpoints/*3/*/model.safetensors")), done.stderr.decode()[-3000:]
    print(f"lerobot-train: 3 steps of ACT on {name}")


if __name__ == "__main__":
    editing("transcode")
    editing("copy")
    relative_actions()
    training("transcode")
