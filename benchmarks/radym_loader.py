"""Random clips of a Radym export: `RadymDataset` against a new decord reader and new npz loads for each read."""

import io
import random
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import OpenEXR

from benchmarks import data
from benchmarks.measure import Figures, call, command
from molmo_assets.demo.motion import RIGS
from molmo_assets.loaders.radym import RadymDataset

FIELDS = ("rgb", "world_from_camera", "depth")
WINDOW, READS, COPIES = 16, 40, 16
"""64 videos, so that most reads find nothing in the cache."""


def radym_loader(house: Path, work: Path, _: Path) -> Figures:
    wrist = next(camera for camera in RIGS["franka"].cameras if "wrist" in camera)
    for video in ("copy", "transcode"):
        flags = ["--format", "radym", "--cameras", wrist, "--depth", "--video", video]
        command("convert", data.copies(house, work / "one", 1), work / video, *flags)
        view = _multiplied(work / video / "views/0", work / f"many-{video}")
        ours = call(f"{__name__}:our_clips", view).cpu_s
        what = f"RadymDataset, video: {video}: against a new decord reader for each read"
        yield what, ">= 1.5", call(f"{__name__}:usual_clips", view, True).cpu_s / ours
        yield f"{what}, with its pictures left as bytes", "", call(f"{__name__}:usual_clips", view, False).cpu_s / ours
    for epochs in (1, 10):
        yield f"RadymDataset, {epochs} epochs: peak MB", "flat", call(f"{__name__}:our_epochs", view, epochs).peak_mb


def _multiplied(view: Path, target: Path) -> Path:
    for file in view.glob("*/*"):
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(COPIES):
            (target / file.parent.name / f"{copy:02d}-{file.name}").hardlink_to(file)
    return target


def _draws(videos: int) -> Iterator[tuple[int, list[int]]]:
    chance = random.Random(0)
    for _ in range(READS):
        start = chance.randrange(data.STEPS - WINDOW + 1)
        yield chance.randrange(videos), list(range(start, start + WINDOW))


def our_clips(view: Path) -> Iterator[object]:
    dataset = RadymDataset(view, fields=FIELDS)
    return (dataset.read(video, frames) for video, frames in _draws(len(dataset)))


def our_epochs(view: Path, epochs: int) -> Iterator[object]:
    dataset = RadymDataset(view, fields=FIELDS, window=4)
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        yield from dataset


def usual_clips(view: Path, as_floats: bool) -> Iterator[object]:
    """Lyra's method, which also keeps ten zips open and turns pictures into channel-first floats."""
    import decord

    keys, open_zip = sorted(path.stem for path in view.glob("rgb/*.mp4")), lru_cache(10)(zipfile.ZipFile)
    for video, frames in _draws(len(keys)):
        reader = decord.VideoReader(str(view / f"rgb/{keys[video]}.mp4"), num_threads=4)
        rgb = reader.get_batch(frames).asnumpy()
        if as_floats:
            rgb = np.ascontiguousarray((rgb.astype(np.float32) / 255).transpose(0, 3, 1, 2))
        reader.seek(0)
        del reader
        with np.load(view / f"pose/{keys[video]}.npz") as stored:
            poses = stored["data"][np.searchsorted(stored["inds"], frames)]
        archive = open_zip(view / f"depth/{keys[video]}.zip")
        planes = [OpenEXR.InputFile(io.BytesIO(archive.read(f"{frame:05d}.exr"))).channel("Z") for frame in frames]
        yield rgb, poses, np.stack([np.frombuffer(plane, np.float16) for plane in planes]).astype(np.float32)
