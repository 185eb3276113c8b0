"""Encoders give the same bytes whatever was in the memory that they are handed."""

import os
import subprocess
import sys

from tests.support import truth

ENCODE = """
import sys
from pathlib import Path
import av
from molmo_assets.demo.footage import render, write_videos
from molmo_assets.demo.motion import Motion
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.video.encode import LOSSLESS_12_BIT, h264, write_video

folder, motion = Path(sys.argv[1]), Motion(1, steps=20, scale=0.3)
write_videos(BatchFile(folder / "trajectories_batch_1_of_1.h5", "config", "train", 0, "house_1"), 0, motion)
pictures = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture, _ in render(motion, motion.rig.wrist_cameras[0])]
for name, codec in {"colour": h264(8), "depth": LOSSLESS_12_BIT}.items():
    frames = [picture.reformat(format=codec.pixel_format) for picture in pictures]
    write_video(folder / f"{name}.mp4", frames, (frames[0].width, frames[0].height), 15, codec)
"""


def test_the_sample_and_transcoded_video_do_not_depend_on_uninitialised_memory(tmp_path):
    for filling in ("85", "200"):
        (tmp_path / filling).mkdir()
        environment = {**os.environ, "MALLOC_PERTURB_": filling}
        subprocess.run([sys.executable, "-c", ENCODE, tmp_path / filling], env=environment, check=True)
    first, second = (truth.checksums(folder) for folder in tmp_path.iterdir())
    assert len(first) == 8
    assert first == second
