"""An older LeRobot on our exports: `older.py READER FOLDER...`."""

import sys
from importlib.metadata import version

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from marks import trace

for root in sys.argv[2:]:
    data, rows = LeRobotDataset("local/export", root=root), None
    if sys.argv[1] == "streaming":
        from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset

        rows = StreamingLeRobotDataset("local/export", root=root)
    print(
        f"lerobot {version('lerobot')}, {sys.argv[1]}: {root.rpartition('/')[2]}: {len(trace(data, rows))} rows, all right"
    )
