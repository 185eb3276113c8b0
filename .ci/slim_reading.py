"""Runs beside the slim package alone. Prints what each loader gives, as JSON."""

import hashlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from molmo_assets import EpisodeDataset, RadymDataset, ShardDataset

FRANKA = "FrankaPickAndPlaceOmniCamConfig"
work = Path(sys.argv[1])
home, exports = work / "home", work / "home/exports/slim"


def bar_code(picture: np.ndarray) -> list[bool]:
    """Scalers differ between FFmpeg's releases, but the frame that they were given must not."""
    height, width = picture.shape[:2]
    cells = picture[height // 24, ((np.arange(24) + 0.5) * width / 24).astype(int)]
    return [bool(np.mean(cell) > (128 if picture.dtype == np.uint8 else 0.3)) for cell in cells]


def summary(facts: Iterable[object]) -> list[object]:
    facts = list(facts)
    return [len(facts), hashlib.sha256(json.dumps(facts).encode()).hexdigest()]


def steps(source: Path | str, **options: Any) -> list[object]:
    dataset = EpisodeDataset(source, on_error="skip", cache_dir=sys.argv[2], **options)
    facts = (
        [
            each["episode_id"],
            each["step"],
            each["instruction"],
            each["action"].round(4).tolist(),
            each["state"].round(4).tolist(),
        ]
        + [bar_code(pictures[-1]) for key in ("images", "depth") for pictures in each.get(key, {}).values()]
        for each in dataset
    )
    return [*summary(facts), dataset.skipped, np.round(dataset.stats["action"]["q99"], 4).tolist()]


two = {"wrist": "wrist*", "exterior": "*"}
print(
    json.dumps(
        {
            "folder": steps(
                work / "houses", config=FRANKA, cameras=two, crop=(0, 2, 0, 0), depth=True, poses=True, paraphrase=True
            ),
            "damaged video": steps(work / "houses", config="RBY1PickAndPlaceDataGenConfig", grasp_weight=2),
            "recipe": steps(home, where="success", preset="groot", size=(96, 160)),
            "hub": steps("allenai/molmobot-data", config=FRANKA, cameras=two, transforms=["trim_idle"]),
            "lerobot": steps(exports / "lerobot/train"),
            "cosmos": summary(
                [each["__key__"], bar_code(each["video"][3])] for each in ShardDataset(exports / "cosmos/train")
            ),
            "webdataset": summary(
                [each["__key__"], bar_code(each["rgb"][0, 1])] for each in ShardDataset(exports / "webdataset/train")
            ),
            "radym": summary(
                [bar_code(each["rgb"][1]), bar_code(each["depth"][1])]
                for each in RadymDataset(exports / "radym/train", fields=["rgb", "depth"], window=2)
            ),
        }
    )
)
