"""Has LeRobot itself record bar-coded episodes: `record.py FOLDER CODEC [EPISODES]`. It imports nothing of ours.

Episode n has 8 + n % 7 steps, and the serial number n. Its first joint is marked as in `demo/marks.py`, and its action
with the next step. In version 3.0 the two cameras start new files at different episodes, since one is harder to code.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from lerobot.datasets import lerobot_dataset

JOINTS = ["shoulder_pan.pos", "shoulder_lift.pos", "elbow_flex.pos", "gripper.pos"]
TASKS = ["Put the cube in the bowl.", "Wipe the plate, naïvely."]
CAMERAS = ["front", "wrist"]
HEIGHT, WIDTH = 64, 96


def picture(serial, camera, step):
    blocks = np.random.default_rng([serial, camera, step]).integers(256, size=(4, 6, 3), dtype=np.uint8)
    made = np.kron(blocks, np.ones((16, 16, 1), np.uint8)) if camera else np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
    bits = (serial << 14 | camera << 10 | step) >> np.arange(24)[::-1] & 1
    made[:8] = 255 * bits[np.arange(WIDTH) * 24 // WIDTH, None]
    return made


def joints(serial, step):
    return np.float32([(serial * 1024 + step) / 2**20, np.sin(step / 3), serial + step / 7, 100.0 * (step > 4)])


def record(root, codec, episodes):
    vector = {"dtype": "float32", "shape": (len(JOINTS),), "names": JOINTS}
    video = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    features = {"action": vector, "observation.state": vector}
    features |= {f"observation.images.{name}": dict(video) for name in CAMERAS}
    create = partial(lerobot_dataset.LeRobotDataset.create, "local/marked", 30, features, root, "so101_follower")
    is_old = lerobot_dataset.CODEBASE_VERSION == "v2.1"
    if is_old:
        lerobot_dataset.encode_video_frames = partial(lerobot_dataset.encode_video_frames, vcodec=codec)
        data = create()
    else:
        from lerobot.configs.video import RGBEncoderConfig

        data = create(rgb_encoder=RGBEncoderConfig(codec), video_files_size_in_mb=0.015, data_files_size_in_mb=0.005)
    for serial in range(episodes):
        for step in range(8 + serial % 7):
            frame = {"observation.state": joints(serial, step), "action": joints(serial, step + 1)}
            frame |= {f"observation.images.{name}": picture(serial, n, step) for n, name in enumerate(CAMERAS)}
            task = TASKS[serial % 3 == 2]
            data.add_frame(*((frame, task) if is_old else (frame | {"task": task},)))
        data.save_episode(**({} if is_old else {"parallel_encoding": False}))
    if not is_old:
        data.finalize()


if __name__ == "__main__":
    record(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 6)
