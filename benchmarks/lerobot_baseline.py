"""LeRobot's own writer and reader, in LeRobot's environment. Each prints its figures as JSON.

`write OUT HOUSE CAMERA...` decodes every frame, then calls `add_frame` and `save_episode`.
`read ROOT HOUSE CAMERA...` takes samples at random, as a trainer does.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

_SAMPLES, _WARM_UP, _COMPARED_EVERY = 400, 20, 7


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def episodes(house: str, cameras: list[str]) -> Iterator[list[dict[str, np.ndarray]]]:
    for number in range(len(list(Path(house).glob(f"episode_*_{cameras[0]}_batch*")))):
        clips = {}
        for camera in cameras:
            with av.open(f"{house}/episode_{number:08d}_{camera}_batch_1_of_1.mp4") as container:
                pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            clips[f"observation.images.{camera}"] = pictures[:-2]
        yield [dict(zip(clips, pictures, strict=True)) for pictures in zip(*clips.values(), strict=True)]


def write(out: str, house: str, *cameras: str) -> dict[str, float]:
    began, data = cpu_seconds(), None
    vectors = {"observation.state": np.zeros(9, np.float32), "action": np.zeros(8, np.float32)}
    features = {key: {"dtype": "float32", "shape": vector.shape, "names": None} for key, vector in vectors.items()}
    for rows in episodes(house, list(cameras)):
        if data is None:
            video = {"dtype": "video", "names": ["height", "width", "channels"]}
            features |= {key: video | {"shape": picture.shape} for key, picture in rows[0].items()}
            data = LeRobotDataset.create("local/baseline", fps=15, features=features, root=out)
        for row in rows:
            data.add_frame(row | vectors | {"task": "pick"})
        data.save_episode()
    data.finalize()
    return {"cpu_s": (cpu_seconds() - began) / data.meta.total_episodes}


def read(root: str, house: str, *cameras: str) -> dict[str, float]:
    torch.set_num_threads(1)
    data = LeRobotDataset("local/data", root=root, video_backend="torchcodec", return_uint8=True)
    for count, index in enumerate(np.random.default_rng(0).integers(len(data), size=_WARM_UP + _SAMPLES)):
        if count == _WARM_UP:
            began = cpu_seconds()
        data[int(index)]
    rate, errors = _SAMPLES / (cpu_seconds() - began), []
    for index, row in enumerate(row for rows in episodes(house, list(cameras)) for row in rows):
        if index % _COMPARED_EVERY == 0:
            sample = data[index]
            errors += [np.mean((sample[key].permute(1, 2, 0).double().numpy() - row[key]) ** 2) for key in row]
    size = sum(video.stat().st_size for video in Path(root).glob("videos/**/*.mp4"))
    return {"samples_per_cpu_s": rate, "psnr_db": 10 * np.log10(255**2 / np.mean(errors)), "bytes": size}


if __name__ == "__main__":
    print(json.dumps({"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])))
