import io
import json
import zipfile
from contextlib import closing
from dataclasses import replace

import numpy as np
import OpenEXR
import pytest
from PIL import Image

from molmo_assets.demo.sample import FRANKA
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Scratch
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.transforms.views import FrameCache
from tests.support import truth
from tests.support.commands import convert
from tests.support.truth import SHOULDER, STORED, WRIST
from tests.support.windows import read_windows


def zipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def exr_channel(content, name):
    """As Lyra reads it."""
    image = OpenEXR.InputFile(io.BytesIO(content))
    window = image.header()["dataWindow"]
    return np.frombuffer(image.channel(name), np.float16).reshape(window.max.y + 1, window.max.x + 1)


@pytest.mark.parametrize("flags", [[], ["--resize", "160x240"]])
def test_each_view_has_its_frames_poses_depth_caption_and_objects(sample_houses, tmp_path, flags):
    convert(
        sample_houses / FRANKA / "part0/train/house_1",
        tmp_path,
        "radym",
        "--cameras",
        SHOULDER,
        WRIST,
        "--depth",
        *flags,
    )
    fields = {view.name: sorted(field.name for field in view.iterdir()) for view in (tmp_path / "views").iterdir()}
    common = ["caption", "intrinsics", "object_info", "pose", "rgb"]
    assert fields == {"0": common, "1": sorted([*common, "depth"])}
    serials = set()
    for video in tmp_path.glob("views/*/rgb/*.mp4"):
        view, key, frames = video.parents[1], video.stem, truth.decode(video)
        serial, place = truth.read_mark(frames[0])[0], {"0": truth.SHOULDER_PLACE, "1": truth.WRIST_PLACE}[view.name]
        motion = STORED[serial].motion
        serials.add(serial)
        assert [truth.read_mark(frame) for frame in frames] == [(serial, place, t) for t in range(motion.steps)]
        assert (view / "caption" / f"{key}.txt").read_text() == f"Pick up the {motion.thing} and put it in the bowl"
        pose, intrinsics = (np.load(view / name / f"{key}.npz") for name in ("pose", "intrinsics"))
        assert pose["inds"].tolist() == intrinsics["inds"].tolist() == list(range(motion.steps))
        cameras = np.linalg.inv(pose["data"])
        if not flags:
            assert np.median(truth.landmark_errors(frames, cameras, intrinsics["data"])) < 0.8
        # Serial 2 stores its points as groups, and the others as JSON rows.
        (point,) = json.loads(zipped(view / "object_info" / f"{key}.zip")["00030.json"])["pickup_obj"]
        np.testing.assert_allclose(
            point, truth.project(np.append(motion.thing_path[30], 1), cameras[30], *intrinsics["data"][30]), atol=0.05
        )
        actions = np.load(tmp_path / "action" / f"{key}.npz")["action"]
        np.testing.assert_array_equal(actions, STORED[serial].actions(sample_houses).astype(np.float32))
        if place == truth.WRIST_PLACE:
            depths = zipped(view / "depth" / f"{key}.zip")
            for t in (0, 17, motion.steps - 1):
                depth = exr_channel(depths[f"{t:05d}.exr"], "Z")
                assert (depth.shape, truth.read_mark(depth, threshold=0.3)) == (frames[0].shape[:2], (serial, place, t))
    assert serials == {1, 2, 3}


@pytest.mark.parametrize("format", ["radym", "webdataset"])
def test_masks_and_flow_are_carried_where_a_source_has_them(house, tmp_path, format):
    def mask(time):
        return np.repeat([[time] * 94 + [200] * 94], 106, axis=0).astype(np.uint8)

    episode = MolmoBot.at(house).read(STORED[5].batch.file(house).key(1))
    camera = replace(
        episode.cameras[WRIST], masks=mask, flow=lambda time: np.full((106, 188, 2), [time, 2], np.float32)
    )
    writer = load_format(Export.model_validate({"format": format, "resize": "212x94"}))
    with closing(Scratch(tmp_path / "scratch", tmp_path)) as scratch:
        samples = writer.convert(writer.prepare(replace(episode, cameras={WRIST: camera}), None, FrameCache()), scratch)
    writer.pack(samples, tmp_path, "stem")
    if format == "radym":
        labels = zipped(next(tmp_path.glob("views/0/mask/*")))["00006.png"]
        flow = np.dstack(
            [exr_channel(zipped(next(tmp_path.glob("views/0/flow/*")))["00006.exr"], name) for name in "UV"]
        )
    else:
        (sample,) = read_windows(tmp_path)
        labels, flow = sample["mask"][6, 0], np.load(io.BytesIO(sample["optical_flow"][(6, 0), (5, 0)]))["data"]
        assert len(sample["optical_flow"]) == len(sample["mask"]) - 1 == 55
    assert np.asarray(Image.open(io.BytesIO(labels))).tolist() == [[6] * 47 + [200] * 47] * 212
    assert (flow.shape, flow[100, 50].tolist()) == ((212, 94, 2), [3, 4])
