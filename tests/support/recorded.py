"""The data sets that LeRobot itself recorded with `tests/conformance/record.py`, and ways to spoil copies of them."""

import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import truth

ARCHIVE = Path(__file__).parents[1] / "sources/lerobot/recorded.tar.xz"
"""`python -m tests.conformance.round_trip LEROBOT_PYTHON --store` makes it again."""
KINDS = ("3.0-av1", "3.0-h264", "2.1-av1", "2.1-h264")
LENGTHS = (8, 9, 10, 11, 12, 13)
JOINTS = ("shoulder_pan.pos", "shoulder_lift.pos", "elbow_flex.pos", "gripper.pos")
CAMERAS = {"front": 0, "wrist": 1}
PUT, WIPE = "Put the cube in the bowl.", "Wipe the plate, naïvely."
EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")


def edit_table(path, change):
    """`change` edits the list of rows in place. The file is written back as one row group, as converters do."""
    rows = pq.read_table(path).to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows), path)


def edit_info(root, change):
    change(info := json.loads((root / "meta/info.json").read_text()))
    (root / "meta/info.json").write_text(json.dumps(info))


def marks_of(frames):
    return [truth.read_mark(frame.to_ndarray(format="rgb24")) for frame in frames]
