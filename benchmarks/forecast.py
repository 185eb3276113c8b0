"""Whether `plan`'s ranges hold what a run then takes: 200 episodes from 100 shards, on a hub that is 100 ms away.

The episodes are small, and filler gives the packages the release's proportions at a smaller size.
"""

import io
import random
from pathlib import Path

import h5py

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, command
from benchmarks.scouting import FarHandler, packed, planned
from molmo_assets.demo.packing import write_split
from molmo_assets.demo.sample import FRANKA
from tests.support.editing import edit_scene

_SHARDS, _PER_SHARD, _EPISODES, _SAMPLE = 100, 6, 200, 60


class _Faster(FarHandler):
    bytes_per_s = 25e6


def forecast(_: Path, work: Path, __: Path) -> Figures:
    _write_repo(data.write_small_house(work / "small"), work / "repo")
    keys = {"cameras": ["wrist_camera_zed_mini"], "validate": {"video": "structure"}, "exports": ["cosmos"]}
    with serving(work / "repo", _Faster) as hub:
        recipe = data.write_recipe(work, select={"where": "object = 'mug'", "episodes": _EPISODES}, **keys)
        outlooks = {"plan": planned(recipe, work / "home")}
        outlooks[f"plan --sample {_SAMPLE}"] = sampled = planned(recipe, work / "home", "--sample", _SAMPLE)
        scouted = hub.traffic["shard_bytes"]
        hub.traffic.clear()
        seconds = command("run", recipe, "--home", work / "home").wall_s
    for name, outlook in outlooks.items():
        # The first plan also has to hold what the sample has taken off the run.
        true = hub.traffic["shard_bytes"] + scouted * (outlook is not sampled)
        least, most = outlook["ranges"]["bytes"]
        yield f"{name}: the low end of its bytes, against the true ones", "<= 1", least / true
        yield f"{name}: the high end of its bytes, against the true ones", ">= 1", most / true
    size = sum(path.stat().st_size for path in (work / "home/exports").rglob("*.tar"))
    for what, bounds, true in (
        ("range requests", sampled["ranges"]["range_requests"], hub.traffic["shard_requests"]),
        ("export's size", sampled["exports"][0]["bytes"], size),
        ("time", sampled["ranges"]["seconds"], seconds),
    ):
        yield f"plan --sample {_SAMPLE}: the low end of its {what}, against the true", "<= 1", bounds[0] / true
        yield f"plan --sample {_SAMPLE}: the high end of its {what}, against the true", ">= 1", bounds[1] / true


def _write_repo(house: Path, repo: Path) -> None:
    """Each batch is one episode, and a third of them pick a mug."""
    noise, packages = random.Random(0), []
    videos = {path.name: path.read_bytes() for path in house.glob("*.mp4")}
    h5 = {}
    for name in ("mug", "cup"):
        with h5py.File(content := io.BytesIO(next(house.glob("*.h5")).read_bytes()), "r+") as file:
            edit_scene(file["traj_0"], object_name=f"{name}_{'a' * 32}_1_0_6")
        h5[name] = content.getvalue()
    for number in range(_SHARDS * _PER_SHARD):
        batches = [f"{batch + 1}_of_20" for batch in range(noise.choice((1, 2, 2, 3, 6)))]
        files = [(f"trajectories_batch_{each}.h5", h5[noise.choice(("mug", "cup", "cup"))]) for each in batches]
        for each in batches:
            files += [(name.replace("1_of_1", each), video) for name, video in videos.items()]
            files += [(f"episode_00000000_filler_batch_{each}.mp4", noise.randbytes(noise.randint(200_000, 400_000)))]
        packages.append(
            (0, f"house_{number}.tar.zst", packed([(f"house_{number}/{name}", each) for name, each in files]))
        )
    write_split(repo, FRANKA, "train", [packages[n : n + _PER_SHARD] for n in range(0, len(packages), _PER_SHARD)])
