"""Runs in LeRobot's own environment, and imports nothing of ours."""

import random
import sys
from importlib.metadata import version
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from marks import joint_mark, mark

AHEAD = (-2, 0, 3)


def check(root, backend):
    plain = LeRobotDataset("local/export", root=root, video_backend=backend)
    cameras = {key: 300 if key in plain.meta.depth_keys else 0.5 for key in plain.meta.video_keys}  # Depth comes in mm.
    deltas = dict.fromkeys([*cameras, "action"], tuple(steps / plain.fps for steps in AHEAD))
    windowed = LeRobotDataset("local/export", root=root, video_backend=backend, delta_timestamps=deltas)
    chance, reads = random.Random(0), 0
    for episode in plain.meta.episodes:
        start, length = episode["dataset_from_index"], episode["length"]
        for step in (0, length - 1, chance.randrange(length)):
            item, window = plain[start + step], windowed[start + step]
            serial, at = joint_mark(plain, "observation.state", item["observation.state"])
            steps = [min(max(step + ahead, 0), length - 1) for ahead in AHEAD]
            assert (at, item["task"], int(item["episode_index"])) == (
                step,
                episode["tasks"][0],
                episode["episode_index"],
            )
            assert joint_mark(plain, "action", item["action"]) == (serial, step + 1)
            assert [joint_mark(plain, "action", row) for row in window["action"]] == [(serial, t + 1) for t in steps]
            assert window["action_is_pad"].tolist() == [
                t != step + ahead for t, ahead in zip(steps, AHEAD, strict=True)
            ]
            for key, threshold in cameras.items():
                assert mark(item[key], threshold) == (serial, step)
                assert [mark(picture, threshold) for picture in window[key]] == [(serial, t) for t in steps]
            reads += 2
    last = plain.num_episodes - 1
    subset = LeRobotDataset("local/export", root=root, episodes=[last], video_backend=backend, delta_timestamps=deltas)
    assert [joint_mark(plain, "action", row)[1] for row in subset[0]["action"]] == [1, 1, 4]
    assert all(plain.meta.stats[key]["q99"].shape[1:] == (1, 1) for key in cameras)
    return plain.num_episodes, reads


top = Path(sys.argv[1])
roots = sorted(info.parents[1] for info in top.rglob("meta/info.json"))
assert roots
for root in roots:
    for backend in ("torchcodec", "pyav"):
        episodes, reads = check(root, backend)
        print(
            f"lerobot {version('lerobot')}, {backend}: {root.relative_to(top)}: {episodes} episodes, {reads} reads, all right"
        )
