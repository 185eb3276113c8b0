"""Many small houses to choose from. Each holds the same four episodes, and filler that stands for large videos."""

import random
import shutil

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.packing import house_package, tar_bytes, write_split
from molmo_assets.demo.sample import FRANKA, SampleBatch, write_houses
from tests.support.editing import edit_scene

HOUSES, PER_SHARD, FILLER_BYTES = 12, 2, 1_500_000
SMALL = {"steps": 20, "scale": 0.16}
MOTIONS = (
    Motion(1, **SMALL),
    Motion(2, success=False, **SMALL),
    Motion(3, fault="short_video", **SMALL),
    Motion(4, **SMALL),
)
VALID = (0, 1, 3)
WITH_A_KETTLE = (2, 7)
"""In these houses, traj_3 picks one. All other episodes pick a mug."""


def write_town(root, executor):
    write_houses(root / "model", [batch := SampleBatch(FRANKA, "train", 0, 0, "1_of_1", MOTIONS)], executor, Progress())
    for number in range(HOUSES):
        house = shutil.copytree(batch.file(root / "model").path.parent, house_of(root, number))
        (house / "episode_00000000_filler_batch_1_of_1.mp4").write_bytes(random.Random(number).randbytes(FILLER_BYTES))
        if number in WITH_A_KETTLE:
            with h5py.File(next(house.glob("*.h5")), "r+") as file:
                edit_scene(file["traj_3"], object_name=f"Kettle_{'a' * 32}_1_0_6")
    return pack_town(root / "repo", [house_package(house_of(root, number)) for number in range(HOUSES)])


def house_of(root, number):
    return root / "houses" / FRANKA / "part0" / "train" / f"house_{number}"


def pack_town(repo, packages, per_shard=PER_SHARD):
    named = [(0, f"house_{number}.tar.zst", package) for number, package in enumerate(packages)]
    write_split(repo, FRANKA, "train", [named[start : start + per_shard] for start in range(0, len(named), per_shard)])
    return repo


def package_of_batches(house, batches, order):
    """The house's one batch under several names. `order` sorts (batch, is a video)."""
    files = [
        ((batch, path.suffix == ".mp4"), f"{house.name}/{path.name.replace('1_of_1', batch)}", path.read_bytes())
        for batch in batches
        for path in sorted(house.iterdir())
    ]
    return zstandard.compress(
        tar_bytes((name, content) for _, name, content in sorted(files, key=lambda f: order(*f[0])))
    )


def write_commercial(repo, allowed):
    rows = [
        {
            "config": FRANKA,
            "split": "train",
            "part": part,
            "path": f"house_{house}.tar.zst",
            "valid_episodes_string": text,
        }
        for (part, house), text in allowed.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), repo / "commercial_episodes.parquet")


def exported(project, *arguments, **keys):
    """(house, traj) of each episode in an export."""
    rows = pq.read_table(project.export(*arguments, **keys) / "episodes.parquet").to_pylist()
    return sorted((int(row["house"].removeprefix("house_")), row["traj"]) for row in rows)


def houses_on_disk(project):
    return sorted(int(path.name.removeprefix("house_")) for path in project.home.glob("raw/*/*/*/house_*"))
