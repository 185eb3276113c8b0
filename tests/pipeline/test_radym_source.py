import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from molmo_assets import ShardDataset
from tests.support import truth
from tests.support.commands import cli
from tests.support.radym import BROKEN, GOOD, read_quarters, write_collection
from tests.support.windows import read_windows

BY_SERIAL = {clip.serial: clip for clip in GOOD}


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("radym"), broken=True)


def source(folder):
    return {"folder": str(folder), "format": "radym", "configs": None}


def array(content, name):
    return np.load(io.BytesIO(content), allow_pickle=True)[name]


def test_a_collection_runs_through_the_graph_with_its_masks_and_flow(collection, project):
    before = truth.checksums(collection)
    exports = [{"format": "webdataset", "buffer": "7s7", "depth": True}, {"format": "cosmos", "depth": True}, "radym"]
    report = project.run(source=source(collection), exports=exports)
    assert (report["state"], report["trainer_folders"], truth.checksums(collection)) == ("up to date", [], before)
    verdicts = {row["house"]: row["reason"] for row in project.catalog()}
    assert verdicts == {clip.name: BROKEN.get(clip) for clip in (*GOOD, *BROKEN)}

    seen = set()
    for sample in read_windows(project.export("webdataset")):
        assert "action" not in sample
        for (t, view), content in sample["rgb"].items():
            serial, *place = truth.read_mark(np.asarray(Image.open(io.BytesIO(content))))
            clip, start = BY_SERIAL[serial], min(sample["rgb"])[0]
            assert place == [view, t]
            assert read_quarters(np.asarray(Image.open(io.BytesIO(sample["mask"][t, view])))) == (serial, view, t)
            assert read_quarters(array(sample["depth"][t, view], "depth")) == (serial + 1, view + 1, t + 1)
            if t > start:
                flow = array(sample["optical_flow"][(t, view), (t - 1, view)], "data")
                assert (read_quarters(flow[..., 0]), flow[0, 0, 1]) == ((serial, view, t), -t)
            pose = array(sample["pose"][start, view], "data").item()[t, view]
            np.testing.assert_allclose(pose @ clip.world_from_camera(view, t), np.eye(4), atol=1e-5)
            seen.add((serial, view, t))
    assert {(1, view, t) for view in (0, 1) for t in range(14)} <= seen

    samples = truth.read_cosmos(project.export(), keys=("video", "camera", "depth", "mask", "flow"))
    assert (len(samples), list(project.export().rglob("action"))) == (2 * len(GOOD), [])
    for sample in samples:
        frames, cameras = truth.decode(sample["video"]), np.loadtxt(io.BytesIO(sample["camera"]))
        marks = [truth.read_mark(frame) for frame in frames]
        assert [read_quarters(mask) for mask in array(sample["mask"], "mask")] == marks
        assert [read_quarters(flow[..., 0]) for flow in array(sample["flow"], "flow")] == marks
        poses = [truth.pose_matrix(*row[4:]) for row in cameras]
        assert max(truth.landmark_errors(frames, poses, cameras[:, :4])) < 1

    episode = next(row["episode_id"] for row in project.catalog() if row["valid"])
    assert cli("show", episode, "--home", project.home, "--out", project.folder / "clip.html", "--json").json["valid"]


def test_a_filter_and_a_choice_of_views_apply_to_clips(collection, project, executor):
    keys = {"source": source(collection), "cameras": ["0"], "select": {"where": "instruction LIKE '% 1_'"}}
    project.bare(executor, **keys)
    rows = pq.read_table(project.export() / "episodes.parquet").to_pylist()
    assert sorted(row["house"] for row in rows) == sorted(clip.name for clip in BROKEN)  # Their faults are in view 1.
    assert project.bare(executor, **keys) == {}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"exports": ["lerobot"]}, "lerobot needs actions"),
        ({"exports": [{"format": "cosmos", "action": "ee_pose"}]}, "exports[0].action: a radym source has no actions"),
        ({"validate": {"visibility": ["0", "ball"]}}, "does not record what a camera sees"),
    ],
)
def test_what_clips_cannot_give_is_refused_before_any_work(collection, project, keys, cause):
    assert cause in project.run(source=source(collection), status=2, **keys)["error"]


def test_views_keep_their_own_captions_and_what_cannot_be_carried_is_said(project, executor, tmp_path):
    clip = GOOD[0].write(tmp_path / "clips")
    clip.path(tmp_path / "clips", "caption", 1).write_text("From behind")
    clip.path(tmp_path / "clips", "mask", 1).unlink()
    project.bare(
        executor, source=source(tmp_path / "clips"), exports=["webdataset", {"format": "cosmos", "frame_stride": 2}]
    )
    (window,) = read_windows(project.export("webdataset"))
    assert [str(array(window["language"][0, view], "prompt")) for view in (0, 1)] == [clip.caption, "From behind"]
    assert ("mask" in window, "optical_flow" in window) == (False, True)
    assert "written without masks" in project.document("webdataset")["warnings"][0]
    assert "Flow is left out" in project.document()["warnings"][0]
    captions = {
        s["__key__"][-1]: s["metas"]["t2w_windows"][0]["qwen2p5_7b_caption"] for s in ShardDataset(project.export())
    }
    assert captions == {"0": clip.caption, "1": "From behind"}
    assert [sample["__key__"][-1] for sample in ShardDataset(project.export(), keys=["video", "mask"])] == ["0"]
    assert cli("verify", project.home / "exports", "--json").json["ok"]
