"""Reads pairs of data sets with LeRobot, and finds the same rows in both: `same_rows.py THEIRS OURS [THEIRS OURS]...`."""

import sys
from importlib.metadata import version
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from marks import mark

for roots in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    theirs, ours = (LeRobotDataset("local/data", root=root) for root in roots)
    assert len(theirs) == len(ours) > 0
    assert (theirs.fps, theirs.meta.robot_type) == (ours.fps, ours.meta.robot_type)
    assert theirs.features.keys() == ours.features.keys()
    for key, feature in theirs.features.items():
        assert all(feature[fact] == ours.features[key][fact] for fact in ("dtype", "shape", "names")), key
    worst, task_numbers = 0.0, set()
    for before, after in ((theirs[index], ours[index]) for index in range(len(theirs))):
        assert before.keys() == after.keys()
        assert before.pop("task") == after.pop("task")
        # We number tasks as they first occur. LeRobot's recorder does too, but its editing tools shuffle them.
        task_numbers.add((int(before.pop("task_index")), int(after.pop("task_index"))))
        for key, value in before.items():
            if key not in theirs.meta.video_keys:
                assert torch.equal(value, after[key]), (key, value, after[key])
                continue
            assert mark(after[key]) == mark(value) == divmod(round(float(after["observation.state"][0]) * 2**20), 1024)
            worst = max(worst, 255 * float((value - after[key]).abs().mean()))
    assert len(task_numbers) == theirs.meta.total_tasks == ours.meta.total_tasks
    assert worst < 6, worst  # The pictures have been encoded once more.
    print(
        f"lerobot {version('lerobot')}: {Path(roots[1]).name}: the same {len(ours)} rows; "
        f"a picture differs by at most {worst:.1f} of 255 on average"
    )
