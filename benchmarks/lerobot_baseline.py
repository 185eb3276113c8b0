"""The usual conversion, run in LeRobot's own environment: decode every frame, `add_frame`, `save_episode`.

Prints the CPU-seconds of one episode, without the imports.
"""

import resource
import sys

import av
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main(out: str, *videos: str) -> None:
    began, clips = cpu_seconds(), {}
    for number, video in enumerate(videos):
        with av.open(video) as container:
            clips[f"observation.images.{number}"] = [
                frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)
            ]
    features = {
        key: {"dtype": "video", "shape": clip[0].shape, "names": ["height", "width", "channels"]}
        for key, clip in clips.items()
    }
    vectors = {"observation.state": np.zeros(9, np.float32), "action": np.zeros(8, np.float32)}
    features |= {key: {"dtype": "float32", "shape": vector.shape, "names": None} for key, vector in vectors.items()}
    data = LeRobotDataset.create("local/baseline", fps=15, features=features, root=out)
    for pictures in list(zip(*clips.values(), strict=True))[:-2]:
        data.add_frame(dict(zip(clips, pictures, strict=True)) | vectors | {"task": "pick"})
    data.save_episode()
    data.finalize()
    print(cpu_seconds() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
