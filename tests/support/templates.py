"""What `like` reads of a data set, as LeRobot 0.7 writes it: its info, its stats and each camera's first video."""

import json

import av
import numpy as np

from molmo_assets.video.encode import keeping_priority

JOINTS = [*(f"joint_{number}.pos" for number in range(7)), "gripper.pos"]
WRIST_KEY, FRONT_KEY = "observation.images.wrist", "observation.images.front"


def numbers(names, dtype="float32"):
    return {"dtype": dtype, "shape": [len(names)], "names": names}


def video(height, width, codec, fps):
    info = {"height": height, "width": width, "codec": codec, "pix_fmt": "yuv420p", "fps": fps, "g": 2, "crf": 30}
    info = {f"video.{key}": value for key, value in info.items()} | {"has_audio": False, "is_depth_map": False}
    return {"dtype": "video", "shape": [height, width, 3], "names": ["height", "width", "channels"], "info": info}


def write_template(folder, fps=15, codec="h264", sizes=None, features=None):
    """Its joints are in degrees, and its gripper is from 0 to 100."""
    sizes = sizes or {WRIST_KEY: (54, 96)}
    own = {"timestamp": "float32"} | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
    features = (
        (features or {"observation.state": numbers(JOINTS), "action": numbers(JOINTS)})
        | {key: video(*size, codec, fps) for key, size in sizes.items()}
        | {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in own.items()}
    )
    (folder / "meta").mkdir(parents=True, exist_ok=True)
    info = {"codebase_version": "v3.0", "fps": fps, "robot_type": "panda", "total_episodes": 1, "features": features}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info))
    ranges = {"min": [-90] * 7 + [0], "max": [90] * 7 + [100]}
    (folder / "meta/stats.json").write_text(json.dumps(dict.fromkeys(("observation.state", "action"), ranges)))
    for key, (height, width) in sizes.items():
        (path := folder / f"videos/{key}/chunk-000/file-000.mp4").parent.mkdir(parents=True, exist_ok=True)
        with keeping_priority(), av.open(str(path), "w") as container:
            stream = container.add_stream({"av1": "libsvtav1"}.get(codec, codec), fps, {"g": "2"})
            stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
            for _ in range(4):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((height, width, 3), np.uint8))))
            container.mux(stream.encode(None))
    return folder


def franka_map(scale=1.0):
    joints = [{"from": f"arm_{number}", "scale": scale} for number in range(7)]
    return {
        WRIST_KEY: "wrist_camera_zed_mini",
        "observation.state": [*joints, {"from": "gripper_0", "scale": -100 / 0.824033, "offset": 100}],
        "action": [*joints, {"from": "gripper_0", "scale": -100 / 255, "offset": 100}],
    }
