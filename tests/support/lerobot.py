"""Reads an export as LeRobot does, with pyarrow and PyAV alone. `make conformance` uses LeRobot itself."""

import json
from functools import cache

import av
import numpy as np
import pyarrow.parquet as pq

from tests.support import truth


class Reader:
    def __init__(self, root):
        self.root, self.info = root, json.loads((root / "meta/info.json").read_text())
        self.stats = json.loads((root / "meta/stats.json").read_text())
        self.rows = [row for path in sorted(root.glob("data/*/*.parquet")) for row in pq.read_table(path).to_pylist()]
        if self.info["codebase_version"] == "v3.0":
            files = sorted(root.glob("meta/episodes/*/*.parquet"))
            self.episodes = [row for path in files for row in pq.read_table(path).to_pylist()]
            self.tasks = list(pq.read_table(root / "meta/tasks.parquet").to_pandas().index)
        else:
            self.episodes = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
            self.tasks = [json.loads(line)["task"] for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
        self.video = cache(self.decode)
        assert [row["index"] for row in self.rows] == list(range(self.info["total_frames"]))
        assert [row["episode_index"] for row in self.episodes] == list(range(self.info["total_episodes"]))

    def decode(self, path):
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            frames = list(container.decode(stream))
            kind = "rgb24" if stream.pix_fmt == "yuv420p" else None
            return np.array([frame.time for frame in frames]), [frame.to_ndarray(format=kind) for frame in frames]

    def picture(self, row, name):
        key, index = name if name in self.info["features"] else f"observation.images.{name}", row["episode_index"]
        place = {
            field: self.episodes[index].get(f"videos/{key}/{field}", 0)
            for field in ("chunk_index", "file_index", "from_timestamp")
        }
        times, frames = self.video(
            self.root
            / self.info["video_path"].format(video_key=key, episode_index=index, episode_chunk=index // 1000, **place)
        )
        distances = np.abs(times - (place["from_timestamp"] + row["timestamp"]))
        assert distances.min() < 1e-4
        return frames[distances.argmin()]

    def trace(self, cameras, joint=0, stride=1):
        """Checks every row against its frames, and returns each episode's serial number."""
        serials = []
        for row in self.rows:
            serial, step = truth.read_joint_mark(row["observation.state"][joint])
            assert step == row["frame_index"] * stride
            assert truth.read_joint_mark(row["action"][joint]) == (serial, step + 1)
            for name, place in cameras.items():
                assert truth.read_mark(self.picture(row, name)) == (serial, place, step)
            serials += [serial] * (step == 0)
            assert row["episode_index"] == len(serials) - 1
            assert [self.tasks[row["task_index"]]] == self.episodes[row["episode_index"]]["tasks"]
        return serials


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]
