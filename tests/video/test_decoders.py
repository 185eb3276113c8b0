"""One suite for every decoder."""

import random

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import BadEpisode
from molmo_assets.demo.footage import render
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.depth import decode_depth, encode_depth
from molmo_assets.video.types import Clip, VideoInfo
from tests.support import truth
from tests.support.gpu import NVDECS, decoder_named
from tests.support.truth import STORED, WRIST


@pytest.fixture(params=["pyav", "decord", *NVDECS, pytest.param("decord-gpu", marks=pytest.mark.gpu)])
def decoder(request, tmp_path):
    with decoder_named(request.param, tmp_path) as loaded:
        yield loaded


@pytest.fixture
def video(sample_houses):
    return STORED[2].video(sample_houses, WRIST)


def packets_of(video):
    with av.open(str(video)) as container:
        return [(entry.pos, entry.size) for entry in container.streams.video[0].index_entries]


def test_the_sample_is_encoded_as_the_release_is(video, sample_houses):
    with av.open(str(video)) as colour, av.open(str(STORED[2].video(sample_houses, f"{WRIST}_depth"))) as depth:
        stream = colour.streams.video[0]
        assert (stream.profile, stream.pix_fmt, str(stream.time_base), stream.has_b_frames) == (
            "High",
            "yuv420p",
            "1/19392",
            True,
        )
        assert depth.streams.video[0].pix_fmt == "gbrp"
    assert probe(Clip(video)) == VideoInfo(52, 188, 106, 15.15)


@pytest.mark.parametrize("in_memory", [False, True])
def test_every_frame_comes_in_order(decoder, video, in_memory):
    frames = list(decoder.frames(Clip(video, video.read_bytes() if in_memory else None)))
    assert [truth.read_mark(frame) for frame in frames] == [(2, 4, step) for step in range(52)]
    # Builds of FFmpeg may round colours differently.
    assert np.abs(np.array(frames, int) - truth.decode(video)).max() <= 3


@pytest.mark.parametrize("indices", [[], [51], [0, 0, 7, 8, 8, 30], list(range(1, 52, 5))])
def test_chosen_frames_are_those_of_decoding_in_order(decoder, video, indices):
    in_order = list(decoder.frames(Clip(video)))
    np.testing.assert_array_equal(list(decoder.frames(Clip(video), indices)), [in_order[index] for index in indices])


def test_a_frame_past_the_end_is_an_error(decoder, video):
    with pytest.raises(BadEpisode, match="has no frame 52"):
        list(decoder.frames(Clip(video), [3, 52]))


def test_depth_is_the_same_to_the_bit_and_near_the_truth(decoder, sample_houses):
    video = STORED[2].video(sample_houses, f"{WRIST}_depth")
    frames = np.array(list(decoder.frames(Clip(video))))
    np.testing.assert_array_equal(frames, truth.decode(video))
    rendered = np.array([depth for _, depth in render(STORED[2].batch.scaled(0.3).motions[1], WRIST)])
    near = rendered < 0.5
    assert np.median(np.abs(decode_depth(frames) - rendered)[near]) < 0.004


@pytest.mark.parametrize("content", [b"", b"junk" * 100, "cut"])
def test_an_unreadable_video_is_named(decoder, video, content):
    clip = Clip(video, video.read_bytes()[:-900] if content == "cut" else content)
    for read in (probe, lambda clip: list(decoder.frames(clip)), lambda clip: decoder.scan(clip, every_frame=True)):
        with pytest.raises(BadEpisode, match=f"house_1/{video.name}"):
            read(clip)


def test_a_zero_filled_hole_in_any_frame_is_found(video):
    check_bitstream(Clip(video))
    chance = random.Random(0)
    for position, size in packets_of(video):
        damaged, start = bytearray(video.read_bytes()), position + chance.randrange(size - 4)
        damaged[start : start + 4] = bytes(4)
        with pytest.raises(BadEpisode, match="damaged picture data"):
            check_bitstream(Clip(video, bytes(damaged)))


def test_sampled_skips_only_unreferenced_frames_that_were_not_asked_for(video):
    def finds(clip, **how):
        try:
            load_decoder("pyav").scan(clip, **how)
        except BadEpisode:
            return True
        return False

    content, skipped = video.read_bytes(), 0
    for position, size in packets_of(video)[1:12]:
        middle = position + size // 3
        clip = Clip(video, content[:middle] + b"\xff" * (size // 3) + content[middle + size // 3 :])
        is_reference = bool(content[position + 4] & 0x60)
        assert finds(clip, every_frame=True)
        assert finds(clip, every_frame=False, also=range(20))
        assert finds(clip, every_frame=False) == is_reference
        skipped += not is_reference
    assert skipped


def test_depth_levels_follow_the_releases_formula():
    pixels = np.array([[[0, 0, 9], [0, 1, 0], [128, 0, 0], [255, 255, 0]]], np.uint8)
    assert decode_depth(pixels).tolist() == [pytest.approx([0, 0.05, 0.3, 0.55])]


@given(st.floats(0, 1))
def test_depth_survives_its_encoding_or_reads_as_nothing(metres):
    expected = metres if 0.05 <= metres <= 0.55 else 0
    assert decode_depth(encode_depth(np.array([[metres]]))).item() == pytest.approx(expected, abs=4e-6)
