import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange

from molmo_assets.video.framing import Framer, Framing
from molmo_assets.video.jpeg import JpegEncoder, jpeg_bytes, planes_of
from molmo_assets.video.types import VideoInfo

BT709, UNSTATED, BT601 = 1, 2, 6


@pytest.mark.parametrize("colour_range", [ColorRange.UNSPECIFIED, ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize("matrix", [BT709, UNSTATED, BT601])
def test_every_level_comes_out_as_ffmpegs_scaler_gives_it(matrix, colour_range):
    framing, chance = Framing.of(VideoInfo(2, 100, 62, 15), None, None), np.random.default_rng(0)
    encode, scale = JpegEncoder(framing, 100), Framer(framing, "yuv420p", full_range=True)
    for _ in range(2):
        frame = av.VideoFrame.from_ndarray(chance.integers(0, 256, (96, 100), np.uint8)[:93], "yuv420p")
        frame.colorspace, frame.color_range = matrix, colour_range
        assert encode(frame) == jpeg_bytes(planes_of(scale(frame)), 100)
