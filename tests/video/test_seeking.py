import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molmo_assets.core.errors import BadEpisode
from molmo_assets.video import seeking
from molmo_assets.video.seeking import Timeline
from molmo_assets.video.types import Clip
from tests.support import truth
from tests.support.radym import B_FRAMES, Marked, punch_hole, write_mp4

PICTURES = [Marked(1).picture(0, frame) for frame in range(45)]
OPEN_GOP = f"{B_FRAMES}:open-gop=1"


def in_stored_order(packet, place):
    packet.pts = packet.dts = place


def with_an_edit_list(packet, _):
    packet.pts, packet.dts = packet.pts - 3, packet.dts - 3


def unevenly(packet, _):
    packet.pts, packet.dts = ((time + 2) ** 2 for time in (packet.pts, packet.dts))


def all_called_keyframes(packet, _):
    packet.is_keyframe = True


SEEKABLE = {
    "one keyframe": {"params": "bframes=3:b-adapt=0:keyint=250:scenecut=0"},
    "several keyframes": {},
    "no B-frames": {"params": "bframes=0:keyint=7"},
    "open groups": {"params": OPEN_GOP},
    "hevc": {"params": OPEN_GOP, "codec": "libx265"},
    "an edit list": {"restamp": with_an_edit_list},
}
AWKWARD = {
    "an uneven rate": {"restamp": unevenly},
    "intra refresh": {"params": "bframes=0:keyint=10:intra-refresh=1"},
    "false timestamps": {"params": OPEN_GOP, "restamp": in_stored_order},
    "false keyframes": {"restamp": all_called_keyframes},
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("videos"), {}
    for kind, options in (SEEKABLE | AWKWARD).items():
        write_mp4(path := folder / f"{kind}.mp4", PICTURES, **options)
        made[kind] = Timeline.of(Clip(path)), truth.decode(path)
    return made


def assert_as_in_order(timeline, in_order, indices):
    found = list(timeline.frames(indices))
    assert sorted(index for index, _ in found) == sorted(set(indices))
    for index, frame in found:
        assert np.array_equal(frame.to_ndarray(format="rgb24"), in_order[index]), index


@pytest.mark.parametrize("kind", SEEKABLE | AWKWARD)
def test_each_frame_alone_equals_decoding_in_order(videos, kind, monkeypatch):
    timeline, in_order = videos[kind]
    assert len(timeline.times) == len(in_order) == (42 if kind == "an edit list" else 45)
    if kind in SEEKABLE:
        monkeypatch.setattr(seeking, "decoded_frames", lambda _, strict: iter(()))
    for index in range(len(in_order)):
        assert_as_in_order(timeline, in_order, [index])


@pytest.mark.parametrize("kind", SEEKABLE | AWKWARD)
@settings(max_examples=10)
@given(indices=st.lists(st.integers(0, 41), min_size=1, max_size=12))
def test_any_list_of_frames_equals_decoding_in_order(videos, kind, indices):
    assert_as_in_order(*videos[kind], indices)


def test_the_usual_test_video_has_b_frames_and_several_keyframes(videos):
    with av.open(str(videos["several keyframes"][0].clip.path)) as container:
        types = [frame.pict_type for frame in container.decode(video=0)]
    assert types.count(av.video.frame.PictureType.I) == 5
    assert types.count(av.video.frame.PictureType.B) > 20


def test_a_hole_and_a_frame_past_the_end_are_errors(videos, tmp_path):
    with pytest.raises(BadEpisode, match="has 45 frames, so no frame 45"):
        list(videos["hevc"][0].frames([3, 45]))
    write_mp4(tmp_path / "holed.mp4", PICTURES)
    punch_hole(tmp_path / "holed.mp4")
    with pytest.raises(BadEpisode, match=r"holed\.mp4 has damaged picture data"):
        Timeline.of(Clip(tmp_path / "holed.mp4"))
