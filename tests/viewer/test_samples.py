"""`show --export --index`: a sample from the export's own files. Frames and rows are traced by their marks."""

import base64
import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets.io.documents import read_document, write_document
from tests.support.commands import Project, cli
from tests.support.pages import copy_of
from tests.support.truth import SHOULDER, STORED, WRIST, WRIST_PLACE, decode, read_joint_mark, read_mark

EXPORTS = {
    "lerobot": {"format": "lerobot", "depth": True, "features": ["phase", "poses"]},
    "old": {"format": "lerobot", "version": "2.1", "group_by": ["robot"]},
    "cosmos": {"format": "cosmos", "depth": True, "group_by": ["robot"]},
    "folder": {"format": "cosmos", "layout": "folder"},
    "action": {"format": "cosmos", "layout": "action"},
    "radym": {"format": "radym", "depth": True},
    "pickled": {"format": "webdataset", "buffer": "3", "depth": True},
    "lowdim": {"format": "webdataset", "buffer": "3", "lowdim": True},
}
KEPT = list(range(10, 26, 2))


@pytest.fixture(scope="module")
def trimmed(house, executor, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trimmed"))
    (project.folder / "middle.py").write_text("def of(episode):\n    return episode.select(range(10, 26))\n")
    exports = [keys | {"name": name, "frame_stride": 2, "cameras": [WRIST]} for name, keys in EXPORTS.items()]
    settings = {"cameras": [WRIST, SHOULDER], "validate": {"video": "structure"}, "transforms": ["middle:of"]}
    project.bare(executor, source={"folder": str(house)}, exports=exports, **settings)
    return project


def shown(folder, index, tmp_path, *flags, status=0):
    page = tmp_path / "page.html"
    report = cli("show", "--export", folder, "--index", index, "--out", page, "--json", *flags, status=status).json
    data = not status and re.search(r'id="data">(.*?)</script>', page.read_text())
    return report, data and json.loads(data[1])


def tiles_of(data):
    frames = decode(base64.b64decode(data["film"]["webm"]))
    return [
        [frame[y : y + high, x : x + wide] for frame in frames]
        for x, y, wide, high in (t["box"] for t in data["tiles"])
    ]


def marks_in(series):
    return [read_joint_mark(value) for value in series["plots"][0]["arm_0"]]


@pytest.mark.parametrize("name", EXPORTS)
def test_a_sample_is_shown_after_transforms_and_stride(trimmed, house, tmp_path, name):
    index, steps = (1, KEPT[4:]) if "buffer" in EXPORTS[name] else (0, KEPT)
    report, data = shown(trimmed.export(name) / ("franka" if "group_by" in EXPORTS[name] else ""), index, tmp_path)
    colour, *depth = tiles_of(data)
    assert (report["warnings"], report["instruction"]) == ([], "Pick up the mug and put it in the bowl")
    assert list(map(read_mark, colour)) == [(5, WRIST_PLACE, step) for step in steps]
    # In the mark, 0.5 m is a one, and has less red than 0.1 m.
    marks = [[read_mark(255 - frame[..., 0])[::2] for frame in frames] for frames in depth]
    assert marks == [[(5, step) for step in steps]] * ("depth" in EXPORTS[name])
    if name != "action":
        plotted = np.array([line for plot in data["actions"][0]["plots"] for line in plot.values()]).T
        assert np.allclose(plotted, STORED[5].actions(house)[steps], atol=1e-6)
    if name in ("lerobot", "old", "radym", "lowdim"):
        assert marks_in(data["states"][0]) == [(5, step) for step in steps]


def test_each_index_of_a_shared_video_file_shows_its_own_frames_and_bytes(finished, tmp_path):
    rows = pq.read_table(finished.export("lerobot") / "episodes.parquet").to_pylist()
    for serial in (2, 6):
        row = next(filter(STORED[serial].is_row, rows))
        report, data = shown(finished.export("lerobot"), row["episode_index"], tmp_path)
        assert [read_mark(frame)[::2] for frame in tiles_of(data)[0]] == [(serial, step) for step in range(50)]
        place = row["part"], f"{row['house']}.tar.zst"
        package = next(each for each in finished.catalog("packages") if (each["part"], each["path"]) == place)
        traced = [report["lineage"][name] for name in ("commit", "offset", "size")]
        assert traced == [finished.document()["source"]["commit"], package["offset"], package["size"]]


def test_an_export_of_another_commit_or_without_a_home_gives_no_byte_range(finished, tmp_path):
    moved = shutil.copytree(finished.export("radym"), tmp_path / "moved")
    document = read_document(moved / "export.json")
    write_document(moved / "export.json", document | {"source": document["source"] | {"commit": "0" * 40}})
    for home, why in ((finished.home, "another source or commit"), (tmp_path / "none", "has no catalog")):
        report, _ = shown(moved, 1, tmp_path, "--home", home)
        lineage = report["lineage"]
        assert (lineage["commit"], lineage["shard"][-9:], lineage["offset"]) == ("0" * 40, "00000.tar", None)
        assert why in report["warnings"][0]


def test_missing_files_and_wrong_folders_are_explained(finished, trimmed, tmp_path):
    without_tars = copy_of(finished, tmp_path)
    report, data = shown(without_tars.export("webdataset"), 0, tmp_path)
    assert (data, "`molmo-assets verify`" in report["warnings"][0]) == (None, True)
    for folder, index, advice in [
        (trimmed.export("cosmos"), 0, "train/franka"),
        (trimmed.export("lowdim"), 2, "samples 0 to 1"),
        (trimmed.export("lowdim"), -1, "samples 0 to 1"),
        (tmp_path, 0, "has no episodes.parquet"),
    ]:
        assert advice in shown(folder, index, tmp_path, status=2)[0]["error"]
