"""Scouting and `plan`, against a hub that is 100 ms away on a link of limited speed."""

import io
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zstandard

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, command
from molmo_assets.demo.hub import Handler, Served
from molmo_assets.demo.packing import tar_bytes, write_split
from molmo_assets.demo.sample import FRANKA
from tests.support.editing import edit_scene

LATENCY_S, BYTES_PER_S = 0.1, 4e6
_PACKAGES, _PER_SHARD = 64, 16
_MORE_BYTES_A_STEP = 1100
"""Compressed. With them, a step of an h5 file takes about 1.5 kB, as in the houses of Ai2's generator."""
_H5_SHARES = 0.065, 0.23


class FarHandler(Handler):
    """All connections share the link."""

    bytes_per_s, free_at, turn = BYTES_PER_S, 0.0, threading.Lock()

    def do_GET(self) -> None:
        time.sleep(LATENCY_S)
        super().do_GET()

    def send_chunk(self, file: Served, chunk: bytes) -> None:
        with self.turn:
            FarHandler.free_at = arrival = max(FarHandler.free_at, time.monotonic()) + len(chunk) / self.bytes_per_s
        time.sleep(max(0, arrival - time.monotonic()))
        super().send_chunk(file, chunk)


def scouting(house: Path, work: Path, _: Path) -> Figures:
    needed = _write_repo(house, work / "repo")
    with serving(work / "repo", FarHandler) as hub:
        cost = command("catalog", "scout", data.write_recipe(work), "--home", work / "all")
        read = hub.traffic["shard_bytes"]
        yield "scouting: range requests for a package", "<= 3", hub.traffic["shard_requests"] / _PACKAGES
        yield "scouting: bytes, against those of the h5 files", "", read / needed
        yield "scouting: time with start-up, against that of its bytes", "<= 1.3", cost.wall_s / (read / BYTES_PER_S)
        yield "scouting: MB for a CPU-second", "", read / 1e6 / cost.cpu_s
        command("catalog", "save", work / "team.catalog", "--home", work / "all")
        hub.traffic.clear()
        recipe = data.write_recipe(work, {"catalog": "team.catalog"}, select={"where": "object = 'mug'"})
        outlook = planned(recipe, work / "colleague")
        yield "plan with a saved catalog: packages left to scout", "0", outlook["packages_to_scout"]
        yield "plan with a saved catalog: bytes read of shards", "0", hub.traffic["shard_bytes"]


def planned(recipe: Path, home: Path, *flags: object) -> Any:
    arguments = [sys.executable, "-m", "molmo_assets", "plan", recipe, "--home", home, "--json", *flags]
    return json.loads(subprocess.run(list(map(str, arguments)), stdout=subprocess.PIPE, check=True).stdout)


def _write_repo(house: Path, repo: Path) -> int:
    """Packages of one to three batches, whose h5 files take a share as in the release. Returns the bytes of those."""
    noise, needed, packages = random.Random(0), 0, []
    for number in range(_PACKAGES):
        batches = [f"{batch + 1}_of_20" for batch in range(noise.choice((1, 1, 1, 2, 3)))]
        h5 = [(f"house_{number}/trajectories_batch_{each}.h5", _h5_of(house, noise)) for each in batches]
        needed += (size := len(packed(h5)))
        video = noise.randbytes(int(size / noise.uniform(*_H5_SHARES)) - size)
        name = f"house_{number}/episode_00000000_filler_batch_{batches[0]}.mp4"
        packages.append((0, f"house_{number}.tar.zst", packed([*h5, (name, video)])))
    write_split(repo, FRANKA, "train", [packages[n : n + _PER_SHARD] for n in range(0, _PACKAGES, _PER_SHARD)])
    return needed


def _h5_of(house: Path, noise: random.Random) -> bytes:
    with h5py.File(content := io.BytesIO(next(house.glob("*.h5")).read_bytes()), "r+") as file:
        for traj in range(data.EPISODES_PER_HOUSE):
            edit_scene(file[f"traj_{traj}"], object_name=f"{'mug' if noise.random() < 0.1 else 'cup'}_{'a' * 32}_1_0_6")
            rows = (noise.randbytes(_MORE_BYTES_A_STEP).ljust(3 * _MORE_BYTES_A_STEP, b"\0") for _ in range(data.STEPS))
            file[f"traj_{traj}/obs/extra/filler"] = np.frombuffer(b"".join(rows), np.uint8).reshape(data.STEPS, -1)
    return content.getvalue()


def packed(files: Sequence[tuple[str, bytes]]) -> bytes:
    """With a window too small to find that the batches are copies."""
    parameters = zstandard.ZstdCompressionParameters.from_level(3, window_log=18, write_content_size=True)
    return zstandard.ZstdCompressor(compression_params=parameters).compress(tar_bytes(files))
