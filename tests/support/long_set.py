"""Many 66 ms episodes, made quickly: a few rendered ones, in many houses."""

import shutil

from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses


def write_long_set(root, executor, houses=42, steps=(51, 67, 53, 90, 59)):
    batch = SampleBatch(
        FRANKA, "train", 0, 0, "1_of_1", tuple(Motion(100 + n, steps=t, scale=0.16) for n, t in enumerate(steps))
    )
    write_houses(root, [batch], executor, Progress())
    first = batch.file(root).path.parent
    for house in range(1, houses):
        shutil.copytree(first, first.with_name(f"house_{house}"))
