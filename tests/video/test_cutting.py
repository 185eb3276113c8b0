import av
import numpy as np
import pytest

from molmo_assets.video.cutting import copy_start
from molmo_assets.video.encode import Codec, write_video
from molmo_assets.video.remux import join
from molmo_assets.video.types import Clip
from tests.support.lerobot import packets
from tests.support.truth import decode

FRAMES = 24


def written(path, pixel_format="yuv420p", **options):
    ramp = np.add.outer(np.arange(48), np.arange(64))[..., None]
    pictures = ((ramp + 5 * step + np.array([0, 10, 20])).astype(np.uint8) for step in range(FRAMES))
    frames = (av.VideoFrame.from_ndarray(each, "rgb24").reformat(format=pixel_format) for each in pictures)
    write_video(path, frames, (64, 48), 15.15, Codec("libx264", pixel_format, {"crf": "12", **options}))
    return path


@pytest.mark.parametrize("settings", ["b-adapt=0:bframes=3", "b-adapt=0:bframes=3:keyint=9:open-gop=1", "bframes=0"])
def test_every_cut_holds_exactly_its_frames_also_when_joined(tmp_path, settings):
    source = written(tmp_path / "source.mp4", **{"x264-params": settings})
    pictures, cuts = decode(source), [tmp_path / f"{count}.mp4" for count in range(1, FRAMES + 1)]
    for count, cut in enumerate(cuts, 1):
        assert copy_start(Clip(source), count, cut, 15)
        assert len(set(packets(cut)) - set(packets(source))) <= 3
    join(tmp_path / "joined.mp4", list(map(Clip, cuts)), 15, 2)
    wanted = np.array([picture for count in range(1, FRAMES + 1) for picture in pictures[:count]], dtype=int)
    # The next frame is 5 levels away.
    assert np.abs(decode(tmp_path / "joined.mp4") - wanted).mean(axis=(1, 2, 3)).max() < 1.5


def test_another_kind_of_video_is_left_to_the_encoder(tmp_path):
    assert not copy_start(Clip(written(tmp_path / "source.mp4", "yuv444p")), 5, tmp_path / "cut.mp4", 15)
    assert not (tmp_path / "cut.mp4").exists()
