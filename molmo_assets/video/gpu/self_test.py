"""A GPU decoder is used only after it has given the CPU's pictures for generated clips, in this very process."""

import os
import sys
import tempfile
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path

import av
import numpy as np

from molmo_assets.video.choice import REMEDIES, refusal, require_library
from molmo_assets.video.encode import Codec, write_video
from molmo_assets.video.gpu import devices as gpus
from molmo_assets.video.pyav import PyAVDecoder
from molmo_assets.video.types import Clip, Decoder

TOLERANCES = {"nvdec": 0.0, "decord-gpu": 3.0}
"""The mean difference allowed in any frame, in levels of 255. decord converts colours in its own way."""
_SIZE, _FRAMES = (200, 120), 20  # Not whole macroblocks, so the decoder must crop.
_B_FRAMES = Codec(
    "libx264", "yuv420p", {"preset": "veryfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=12"}
)


def proven_decoder(name: str) -> Decoder:
    require_library(name)
    if isinstance(outcome := _outcome(name, os.getpid()), str):
        raise refusal(name, outcome, REMEDIES[name])
    return outcome


@cache
def _outcome(name: str, pid: int) -> Decoder | str:
    """The decoder, or why there is none. A forked process cannot use its parent's."""
    try:
        decoder = _unproven(name)
        _compare(decoder, TOLERANCES[name])
    except Exception as error:  # Whatever a driver throws, the answer is no.
        cause = error.cause if isinstance(error, gpus.GpuFault) else gpus.first_line(error)
        if "CUDA not enabled" in cause:
            return "this decord was built without CUDA, as its wheel is."
        return f"a trial of {name} failed ({cause})."
    return decoder


def _unproven(name: str) -> Decoder:
    if name == "nvdec":
        from molmo_assets.video.gpu.nvdec import NvdecDecoder

        return NvdecDecoder(gpus.own_gpu())
    from molmo_assets.video.gpu.decord import DecordGpuDecoder

    return DecordGpuDecoder(gpus.own_gpu())


def _compare(decoder: Decoder, tolerance: float) -> None:
    """One clip twice, with another broken off between them: nothing may be left over in a reused decoder."""
    clip, other = trial_clip(0), trial_clip(1)
    for each, count in ((clip, None), (other, _FRAMES // 2), (clip, None)):
        with closing(decoder.frames(each)) as frames:
            found = list(islice(frames, count))
        wanted = list(islice(PyAVDecoder().frames(each), count))
        if len(found) != len(wanted):
            raise ValueError(f"it gave {len(found)} of {len(wanted)} frames")
        for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
            if ours.shape != theirs.shape or np.abs(ours.astype(np.int16) - theirs).mean() > tolerance:
                raise ValueError(f"frame {index} differs from the CPU's")
    decoder.scan(clip, every_frame=True)


def trial_clip(number: int) -> Clip:
    """Moving waves of strong colour, in which a wrong frame, matrix or range shows plainly."""
    rows, columns = np.mgrid[: _SIZE[1], : _SIZE[0]]
    phases = np.stack([columns / 31, rows / 23, (rows + columns) / 41], axis=-1) + 2 * number
    pictures = ((127.5 + 127 * np.sin(phases + step / 4)).astype(np.uint8) for step in range(_FRAMES))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.mp4")
        write_video(path, (av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures), _SIZE, 15, _B_FRAMES)
        return Clip(path, path.read_bytes())


def _report(name: str) -> str:
    if isinstance(outcome := _outcome(name, os.getpid()), str):
        return f"trial failed: {outcome}"
    return f"trial passed: a trial of {name} gave the CPU's pictures (visible GPUs: {gpus.count_gpus()})."


if __name__ == "__main__":
    print(f"\n{_report(sys.argv[1])}", flush=True)
