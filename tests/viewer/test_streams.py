import av
import pytest

from molmo_assets.video.types import Clip
from molmo_assets.viewer.streams import Stream
from tests.support.truth import STORED, WRIST, read_mark


@pytest.fixture(scope="module")
def index_first(sample_houses, tmp_path_factory):
    """A video that still opens when its end is cut off, and where each of its packets ends."""
    path = tmp_path_factory.mktemp("streams") / "whole.mp4"
    with (
        av.open(STORED[5].video(sample_houses, WRIST)) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.mux(packet)
    with av.open(path) as container:
        return path.read_bytes(), [packet.pos + packet.size for packet in container.demux() if packet.size]


def test_wherever_a_video_is_cut_its_frames_keep_their_steps(index_first, tmp_path):
    content, ends = index_first
    for kept in range(20, 32):
        (tmp_path / "cut.mp4").write_bytes(content[: ends[kept - 1]])
        pictures = list(Stream.open(Clip(tmp_path / "cut.mp4"), is_depth=False).pictures())
        assert kept - 4 <= len(pictures) <= kept
        assert [read_mark(picture)[2] for picture in pictures] == list(range(len(pictures)))


def test_a_frame_whose_damage_the_decoder_hides_is_shown_and_flagged(index_first, tmp_path):
    content, ends = index_first
    (tmp_path / "cut.mp4").write_bytes(content[: ends[0] - 600] + b"\xff" * 500 + content[ends[0] - 100 :])
    stream = Stream.open(Clip(tmp_path / "cut.mp4"), is_depth=False)
    assert len(list(stream.pictures())) == 58
    assert stream.damaged[0] == 0
