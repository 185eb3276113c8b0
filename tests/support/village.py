"""The town's houses with one camera and no filler, in repos that are quick to make and to run."""

import hashlib
import json
import shutil

import pyarrow.parquet as pq

from molmo_assets.demo.packing import house_package, write_split
from molmo_assets.demo.sample import FRANKA
from tests.support.town import house_of
from tests.support.truth import SHOULDER, WRIST

QUICK = {"cameras": [WRIST], "validate": {"video": "structure"}}


def write_village(root, town_root):
    for number in range(8):
        house = shutil.copytree(house_of(town_root, number), root / f"house_{number}")
        # The town's short video is the shoulder's.
        next(house.glob(f"*2_{SHOULDER}_*")).replace(next(house.glob(f"*2_{WRIST}_batch*")))
        for video in house.glob("*.mp4"):
            if WRIST not in video.name:
                video.unlink()
        (root / f"{number}.package").write_bytes(house_package(house))


def publish_village(hub, village, folder, **splits):
    """Each split is a list of shards, and each of those a list of house numbers."""
    repo = folder / hashlib.sha256(repr(splits).encode()).hexdigest()[:12]
    for split, shards in () if repo.exists() else splits.items():
        packages = [[(0, f"house_{n}.tar.zst", (village / f"{n}.package").read_bytes()) for n in own] for own in shards]
        write_split(repo, FRANKA, split, packages)
    return hub.publish(repo)


def as_a_trainer_sees(export):
    """By globbing, with none of our code. What may differ between two homes is left out."""
    seen = {}
    for path in sorted(path for path in export.glob("[!.]*/**/*") if path.is_file()):
        name = path.relative_to(export).as_posix()
        split, is_lerobot = name.partition("/")[0], (export / name.partition("/")[0] / "meta").exists()
        if path.name == "export.json":
            document = json.loads(path.read_bytes())
            seen[name] = [document[key] for key in ("complete", "select", "validation")], document["counts"]["episodes"]
            seen[name] += document["source"] | {"commit": None}, document["settings"] | {"to": None}
        elif path.name == "wdinfo.json":
            seen[name] = json.loads(path.read_bytes()) | {"root": None}
        elif path.name == "episodes.parquet":
            seen[name] = sorted(pq.read_table(path)["episode_id"].to_pylist())
        elif is_lerobot and name.startswith(f"{split}/data/"):  # Its numbers depend on the order of arrival.
            rows = pq.read_table(path, columns=["frame_index", "action", "observation.state"]).to_pylist()
            seen[f"{split} rows"] = sorted([*seen.get(f"{split} rows", ()), *map(str, rows)])
        elif is_lerobot and name.startswith(f"{split}/videos/"):
            seen[f"{split} videos"] = sorted([*seen.get(f"{split} videos", ()), _digest(path)])
        elif not is_lerobot and path.suffix.rstrip("~") != ".set-aside" and not path.name.startswith("."):
            seen[name] = _digest(path)
    return seen


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
