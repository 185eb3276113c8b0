"""Synthetic Franka episodes at the released size: 624x352, 220 steps, five cameras and depth."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.recording import json_rows, write_h5
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses
from molmo_assets.sources.molmobot.layout import RELEASE, BatchFile, shard_path
from molmo_assets.sources.molmobot.manifest import MANIFEST_SCHEMA
from molmo_assets.video.remux import join
from molmo_assets.video.types import Clip

STEPS, EPISODES_PER_HOUSE = 220, 4
SPLIT = f"{FRANKA}/part0/train"


def write_recipe(folder: Path, source: dict[str, object] | None = None, **keys: object) -> Path:
    recipe = {"name": "bench", "source": {"repo": RELEASE} | (source or {}), **keys}
    (folder / "bench.yaml").write_text(json.dumps(recipe))
    return folder / "bench.yaml"


def write_house(root: Path) -> Path:
    return _written(root, [Motion(n, steps=STEPS) for n in range(EPISODES_PER_HOUSE)])


def write_small_house(root: Path) -> Path:
    """So little work that the cost of a shard as such shows."""
    return _written(root, [Motion(0, steps=12, scale=0.16)])


def _written(root: Path, motions: list[Motion]) -> Path:
    batch = SampleBatch(FRANKA, "train", 0, 0, "1_of_1", tuple(motions))
    with LocalExecutor() as executor:
        write_houses(root, [batch], executor, Progress())
    return batch.file(root).path.parent


def copies(house: Path, root: Path, count: int) -> Path:
    for number in range(count):
        shutil.copytree(house, root / SPLIT / f"house_{number}", dirs_exist_ok=True)
    return root


def write_long_episode(house: Path, root: Path, times: int = 10) -> Path:
    file = BatchFile(root / SPLIT / "house_0/trajectories_batch_1_of_1.h5", FRANKA, "train", 0, "house_0")
    write_h5(file, [Motion(0, steps=STEPS * times)])
    for video in house.glob("episode_00000000_*"):
        join(file.path.with_name(video.name), [Clip(video)] * times, fps=15, delay=2)
    return root


def write_tiny_files(root: Path, count: int) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(root / ".template", "w") as file:
        for path in ("actions/joint_pos", "obs/agent/qpos", "obs/agent/qvel"):
            file[f"traj_0/{path}"] = json_rows([{"arm": [0.0] * 7}] * 3)
    for number in range(count):
        (root / f"house_{number}").mkdir(exist_ok=True)
        shutil.copy(root / ".template", root / f"house_{number}/trajectories_batch_1_of_1.h5")
    return root


def write_full_size_manifests(repo: Path, rows: int = 324_497, shards: int = 4050, configs: int = 9) -> Path:
    """The shards are empty files, since planning never reads one."""
    for number, indices in enumerate(np.array_split(np.arange(rows), configs)):
        config, places = f"Config{number}", indices - indices[0]
        shard_ids, size = places * (shards // configs) // len(places), np.full(len(places), 27_000_000)
        columns = [
            [f"house_{place}.tar.zst" for place in places],
            shard_ids,
            places % 80 * size,
            size,
            size,
            places % 3,
        ]
        for shard_id in np.unique(shard_ids):
            (repo / shard_path(config, "train", shard_id)).parent.mkdir(parents=True, exist_ok=True)
            (repo / shard_path(config, "train", shard_id)).touch()
        pq.write_table(pa.table(columns, schema=MANIFEST_SCHEMA), repo / config / "train_pkgs-00000-of-00001.parquet")
    return repo
