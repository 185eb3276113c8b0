"""What every export says about itself, whatever its format."""

import pyarrow as pa

from molmo_assets.catalog.tables import EPISODES, described
from molmo_assets.source.layout import RELEASE

EXPORT_FILE = "export.json"
EPISODES_FILE = "episodes.parquet"
RETIRED_FOLDER = ".retired"
"""Beside a file that a refresh has replaced: where it stays a while, for jobs that are already running."""
PER_PIXEL_KEYS = ("depth", "mask", "flow")
"""Only some Cosmos samples have these. A folder's name says which, since the reader pairs tars by position."""

CONVENTIONS = {
    "alignment": "the action at time t is the one taken from frame t; an episode of T frames has T - 2 actions",
    "intrinsics": "in the exported pixels, with the picture's top left corner at (0, 0)",
    "camera_axes": "OpenCV: x right, y down, z forward",
    "units": "metres and radians, and grippers as stored; a depth of 0 means no reading",
    "missing_groups": "a move group without a command holds its last target, or for relative actions does not move",
}

_FROM_CATALOG = "episode_id config split part house batch traj shard_id robot instruction success steps fps"
_OWN = described(
    ("filled_rows", pa.int64(), "how many actions lacked a move group"),
    ("episode_index", pa.int64(), "its number, in a format that has them"),
    ("group", pa.string(), "the folder that group_by chose"),
    ("keys", pa.list_(pa.string()), "its samples' keys"),
    ("files", pa.list_(pa.string()), "the file that holds each of those samples"),
)
EXPORTED_EPISODES = pa.schema([*map(EPISODES.field, _FROM_CATALOG.split()), *_OWN], metadata=_OWN.metadata)


def attribution(origin: str) -> dict[str, str]:
    credit = (
        f"Contains information from MolmoBot-data (https://huggingface.co/datasets/{RELEASE}) by the Allen "
        "Institute for AI (Ai2), which is made available under the ODC Attribution License (ODC-BY 1.0)."
    )
    if origin.lower() == RELEASE:
        return {"licence": "ODC-BY-1.0", "credit": credit}
    proviso = f"This export was not made straight from {RELEASE}. As far as its source holds that data:"
    return {"licence": "ODC-BY-1.0, for any MolmoBot-data in it", "credit": f"{proviso} {credit}"}
