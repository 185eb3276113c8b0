"""A stretch of a shared file gives its own frames and no others, to every reader."""

import os
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from molmo_assets.core.clips import Clip, Stretch
from molmo_assets.core.episode import Camera
from molmo_assets.core.errors import BadEpisode
from molmo_assets.demo.marks import stamp
from molmo_assets.transforms.views import CameraView, FrameCache
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import frame_times_s, probe
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.encode import Codec, write_video
from molmo_assets.video.excerpts import copy_stretch, read_index
from molmo_assets.video.framing import Framing
from molmo_assets.video.gpu.packets import packets_for_gpu
from molmo_assets.video.pyav import as_picture, decoded_frames
from molmo_assets.video.seeking import Timeline
from molmo_assets.viewer.contact_sheet import contact_sheet
from molmo_assets.viewer.streams import Stream
from tests.support import truth

FPS, FRAMES = 30, 40
B_FRAMES = "bframes=3:b-adapt=0:keyint=10:scenecut=0"
CODECS = {
    "av1": Codec("libsvtav1", "yuv420p", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "av1 in long groups": Codec("libsvtav1", "yuv420p", {"g": "16", "preset": "12", "svtav1-params": "lp=1"}),
    "h264": Codec("libx264", "yuv420p", {"x264-params": B_FRAMES}),
    "h264 in open groups": Codec("libx264", "yuv420p", {"x264-params": f"{B_FRAMES}:open-gop=1"}),
}


def marked(step):
    stamp(picture := np.full((96, 96, 3), 128, np.uint8), 1, 0, step, black=0, white=255)
    return av.VideoFrame.from_ndarray(picture, "rgb24")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stretches")
    for name, codec in CODECS.items():
        write_video(folder / f"{name}.mp4", map(marked, range(FRAMES)), (96, 96), FPS, codec)
    return {name: folder / f"{name}.mp4" for name in CODECS}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these calls")
def test_encoding_av1_leaves_the_process_its_usual_priority(videos):
    assert os.sched_getscheduler(0) not in (os.SCHED_FIFO, os.SCHED_RR)


def camera_of(video, start, end, error_s=0.0):
    return Camera("top", video, stretch=Stretch(start / FPS + error_s, end / FPS + error_s))


def steps_in(pictures):
    return [truth.read_mark(picture)[2] for picture in pictures]


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=12)
@given(ends=st.sets(st.integers(0, FRAMES), min_size=2, max_size=2), error_s=st.floats(-0.01, 0.01))
@example(ends={0, FRAMES}, error_s=0)
@example(ends={9, 10}, error_s=0)
@example(ends={10, 20}, error_s=-1e-7)
def test_every_reader_gives_exactly_the_stretch(videos, codec, ends, error_s):
    steps = list(range(*sorted(ends)))
    clip, last = camera_of(videos[codec], *sorted(ends), error_s).clip(), len(steps) - 1
    assert probe(clip).frames == len(steps)
    assert steps_in(map(as_picture, decoded_frames(clip))) == steps
    assert steps_in(Stream.open(clip, is_depth=False).pictures()) == steps
    assert steps_in(as_picture(frame) for _, frame in Timeline.of(clip).frames([last])) == steps[-1:]
    for name in ("pyav", "decord"):
        assert steps_in(load_decoder(name).frames(clip, [0, last])) == [steps[0], steps[-1]]
        load_decoder(name).scan(clip, every_frame=True)
    assert packets_for_gpu(clip) is None
    assert "![frames]" in contact_sheet([(clip, None)])


def copied(content, stretch, target):
    """Returns the copy, and which of the file's bytes were read after its index."""
    asked = set()

    def read(start, end):
        asked.update(range(start, end))
        return [content[start:end]]

    index = read_index(read, len(content))
    asked.clear()
    copy_stretch(read, len(content), index, stretch, target)
    return Clip(target, stretch=stretch), asked


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=15)
@given(ends=st.sets(st.integers(0, FRAMES), min_size=2, max_size=2), error_s=st.floats(-0.01, 0.01))
@example(ends={0, FRAMES}, error_s=0)
@example(ends={29, 30}, error_s=0)
@example(ends={30, 40}, error_s=1e-7)
def test_a_copied_stretch_has_the_same_pictures_at_the_same_times(videos, codec, ends, error_s):
    clip = camera_of(videos[codec], *sorted(ends), error_s).clip()
    copy, asked = copied(clip.path.read_bytes(), clip.stretch, clip.path.with_name("copy.mp4"))
    assert frame_times_s(copy) == pytest.approx(np.arange(*sorted(ends)) / FPS)
    assert np.array_equal(*(list(map(as_picture, decoded_frames(each))) for each in (clip, copy)))
    load_decoder("pyav").scan(copy, every_frame=True)
    with av.open(str(clip.path)) as container:
        read = [place for place, entry in enumerate(container.streams.video[0].index_entries) if entry.pos in asked]
    lead, lag = {"av1": (1, 0), "av1 in long groups": (15, 0)}.get(codec, (16, 2))
    assert min(ends) - lead <= read[0]
    assert read[-1] < max(ends) + lag


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", bytes(100), b"\0\0\0\1mdat" + bytes(20)])
def test_a_stretch_of_what_is_no_video_is_a_bad_episode(tmp_path, content):
    with pytest.raises(BadEpisode):
        copied(content, Stretch(0, 1), tmp_path / "copy.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("start", [0, 10, 13])
def test_an_export_never_copies_the_whole_file(videos, tmp_path, start):
    camera = camera_of(videos["h264"], start, start + 10)
    info = probe(camera.clip())
    view = CameraView(camera, Framing.of(info, None, None, 2), list(range(10)), 10, FrameCache(), info.is_trimmed)
    for written in (
        view.video(tmp_path / "a.mp4", FPS, transcode=False),
        view.exact_video(tmp_path / "b.mp4", FPS, transcode=False),
    ):
        assert steps_in(truth.decode(written)) == list(range(start, start + 10))


def test_episodes_of_one_file_share_no_cached_frames(videos):
    cache = FrameCache(is_shared=True)
    for start in (0, 5):
        frames = cache.frames(camera_of(videos["av1"], start, start + 5).clip(), 5)
        assert steps_in(map(as_picture, frames)) == list(range(start, start + 5))


def test_damage_costs_only_the_stretch_that_it_lies_in(videos):
    content = bytearray(videos["h264"].read_bytes())
    with av.open(str(videos["h264"])) as container:
        position = container.streams.video[0].index_entries[10].pos
    content[position + 8 : position + 20] = bytes(12)
    before, damaged, after = (
        replace(camera_of(videos["h264"], start, start + 10).clip(), content=bytes(content)) for start in (0, 10, 20)
    )
    for clip in (before, after):
        check_bitstream(clip)
        load_decoder("pyav").scan(clip, every_frame=True)
    with pytest.raises(BadEpisode, match=r"h264\.mp4 from 0\.33 s to 0\.67 s has damaged picture data"):
        check_bitstream(damaged)


def test_a_stretch_past_the_end_has_only_the_frames_that_exist(videos):
    assert probe(Clip(videos["av1"], stretch=Stretch(1, 2))).frames == 10
    assert probe(Clip(videos["av1"], stretch=Stretch(5, 6))).frames == 0
