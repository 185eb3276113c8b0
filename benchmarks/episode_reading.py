"""Reads an epoch of EpisodeDataset, in LeRobot's environment. Each verb prints its figures as JSON.

`compare WORK CAMERA...` takes turns with LeRobot and with bare decoding, so that a change in the machine's speed
strikes all three alike. `workers WORK N CAMERA...` reads through torch's DataLoader.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
import torch

from molmo_assets import EpisodeDataset

BATCH, HORIZON, STEPS = 64, 16, 218
_TURNS = {"ours": 32 * BATCH, "lerobot": 40, "decoded": STEPS}


def decoded(work: str, cameras: list[str]) -> Iterator[object]:
    """Every frame in order on one thread, with no conversion."""
    for first in cycle(sorted(Path(work).glob(f"houses/*/*/*/*/*_{cameras[0]}_batch*"))):
        containers = [av.open(str(first).replace(cameras[0], camera)) for camera in cameras]
        for container in containers:
            container.streams.video[0].codec_context.thread_count = 1
        yield from zip(*(container.decode(video=0) for container in containers), strict=True)


def lerobot(work: str) -> Iterator[object]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    chunk = {"action": [step / 15 for step in range(HORIZON)]}
    data = LeRobotDataset(
        "local/data", f"{work}/usual", delta_timestamps=chunk, video_backend="torchcodec", return_uint8=True
    )
    random = np.random.default_rng(0)
    samples = (data[int(random.integers(len(data)))] for _ in count())
    list(islice(samples, 20))  # It opens its decoders.
    return samples


def compare(work: str, *cameras: str) -> dict[str, float]:
    others = {"lerobot": lerobot(work), "decoded": decoded(work, list(cameras))}
    cpu_s, counts = Counter[str](), Counter[str]()

    def ours() -> Iterator[object]:
        for sample in EpisodeDataset(f"{work}/houses", cameras=cameras, horizon=HORIZON):
            yield seen.append((sample["episode_id"], sample["step"]))

    def take(name: str, reader: Iterator[object], most: int) -> int:
        cpu_began = time.process_time()
        counts[name] += (taken := sum(1 for _ in islice(reader, most)))
        cpu_s[name] += time.process_time() - cpu_began
        return taken

    seen: list[tuple[str, int]] = []
    began = time.perf_counter()
    take("ours", samples := ours(), BATCH)
    first_batch_s = time.perf_counter() - began
    while take("ours", samples, _TURNS["ours"]):
        for name, reader in others.items():
            take(name, reader, _TURNS[name])
    batches = [seen[start : start + BATCH] for start in range(0, len(seen), BATCH)]
    return {
        "samples_per_cpu_s": counts["ours"] / cpu_s["ours"],
        **{f"{name}_per_cpu_s": counts[name] / cpu_s[name] for name in others},
        "first_batch_s": first_batch_s,
        "episodes_in_a_batch": np.mean([len({episode for episode, _ in batch}) for batch in batches]),
        "least_quarter": np.bincount([4 * step // STEPS for _, step in batches[0]], minlength=4).min() / BATCH,
    }


def workers(work: str, number: str, *cameras: str) -> dict[str, float]:
    began, dataset = time.perf_counter(), EpisodeDataset(f"{work}/houses", cameras=cameras, horizon=HORIZON)
    total = sum(len(batch["step"]) for batch in torch.utils.data.DataLoader(dataset, BATCH, num_workers=int(number)))
    return {"samples_per_s": total / (time.perf_counter() - began)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"compare": compare, "workers": workers}[sys.argv[1]](*sys.argv[2:])))
