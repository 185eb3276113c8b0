"""Has LeRobot's own tools upgrade, merge and thin what it recorded: `rework.py FOLDER`."""

import shutil
import sys
from pathlib import Path

from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

top = Path(sys.argv[1])
convert_dataset("local/old", root=shutil.copytree(top / "2.1-av1", top / "upgraded"), push_to_hub=False)
av1, h264 = (LeRobotDataset("local/data", root=top / name) for name in ("3.0-av1", "3.0-h264"))
merge_datasets([av1] * 18, "local/merged", top / "merged")  # More episodes than a shard holds.
delete_episodes(h264, [1, 4], top / "thinned", "local/thinned")
