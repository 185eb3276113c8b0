"""Videos as people's own tools leave them."""

import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets import MolmoAssetsError, RadymDataset, stream_steps
from molmo_assets.video.container import probe
from molmo_assets.video.types import Clip
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.editing import edit
from tests.support.radym import Marked, write_mp4
from tests.support.truth import STORED, WRIST

DEPTH = f"{WRIST}_depth"


@pytest.fixture
def root(sample_houses, tmp_path):
    """House 1: serials 1, 2 and 3."""
    shutil.copytree(STORED[1].h5(sample_houses).parent, STORED[1].h5(tmp_path / "houses").parent)
    return tmp_path / "houses"


def copy_packets(path, *, hidden=0, prepare=lambda stream: None):
    """Without encoding, as `ffmpeg -c copy` does. `-ss` leaves frames before the start, and hides them."""
    with av.open(path) as source, av.open(copy := path.with_name("copy.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        prepare(stream)
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            shift = hidden * packet.duration
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            target.mux(packet)
    copy.replace(path)


@pytest.mark.parametrize("format", ["lerobot", "cosmos", "radym"])
def test_a_trimmed_video_is_exported_as_exactly_the_frames_that_it_shows(root, tmp_path, format):
    pictures = truth.decode(video := STORED[2].video(root, WRIST))
    write_mp4(video, [np.zeros_like(pictures[0])] * 7 + pictures, fps=15)
    copy_packets(video, hidden=7)
    assert (probe(Clip(video)).is_trimmed, len(truth.decode(video))) == (True, 52)
    layout = ["--video", "copy"] + ["--layout", "folder"] * (format == "cosmos")
    assert convert(root, tmp_path / "out", format, "--cameras", WRIST, *layout)["episodes"] == 3
    marks = []
    for path in (tmp_path / "out").rglob("*.mp4"):
        with av.open(path, options={"ignore_editlist": "1"}) as container:  # As some readers do.
            marks += [truth.read_mark(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    cut = 2 * (format == "lerobot")  # It has only the frames with an action.
    assert [step for serial, _, step in marks if serial == 2] == list(range(52 - cut))
    assert len(marks) == 124 + 52 + 55 - 3 * cut


@pytest.mark.parametrize("turn", [(90, False), (180, False), (-90, False), (0, True)])
def test_a_video_that_is_flagged_as_turned_or_mirrored_is_refused_by_name(root, tmp_path, turn):
    (clip := Marked(1)).write(tmp_path / "clips")
    for video in (STORED[2].video(root, WRIST), clip.path(tmp_path / "clips", "rgb")):
        copy_packets(video, prepare=lambda stream: stream.set_display_rotation(turn[0], hflip=turn[1]))
    (rejection,) = cli("validate", root, "--dry-run", "--video-check", "structure", "--json").json["rejections"]
    assert (rejection["reason"], STORED[2].video(root, WRIST).name in rejection["detail"]) == ("video_rotated", True)
    with pytest.raises(MolmoAssetsError, match=r"clip1\.mp4 is flagged to be shown turned"):
        RadymDataset(tmp_path / "clips")[0]


def test_a_title_that_is_not_utf8_is_no_matter(root):
    video = STORED[2].video(root, WRIST)
    content = video.read_bytes()
    assert b"VideoHandler" in content
    video.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert probe(Clip(video)).frames == 52


def as_yuv(root):
    write_mp4(video := STORED[2].video(root, DEPTH), truth.decode(video))


def named_but_absent(root):
    name = np.frombuffer(STORED[2].video(root, DEPTH).name.encode(), np.uint8)
    edit(STORED[2], root, lambda group: group["obs/sensor_data"].update({DEPTH: name}))
    STORED[2].video(root, DEPTH).unlink()


@pytest.mark.parametrize(("spoil", "cause"), [(as_yuv, "is stored as yuv420p"), (named_but_absent, "does not exist")])
def test_bad_depth_costs_an_episode_only_where_depth_is_used(root, project, executor, spoil, cause):
    spoil(root)
    exports = ["cosmos", {"name": "deep", "format": "radym", "depth": True}]
    project.bare(executor, source={"folder": str(root)}, cameras=[WRIST], exports=exports)
    assert [row["valid"] for row in project.catalog()] == [True] * 3
    assert [project.document(name)["counts"]["episodes"] for name in ("cosmos", "deep")] == [3, 2]
    (skipped,) = project.document("deep")["skipped"]
    assert (skipped["reason"], f"{STORED[2].video(root, DEPTH).name} {cause}" in skipped["detail"]) == (
        "depth_invalid",
        True,
    )
    (rejection,) = cli("validate", root, "--dry-run", "--video-check", "structure", "--json").json["rejections"]
    assert cause in rejection["detail"]
    assert len({step["traj_info"]["episode_id"] for step in stream_steps(root, cameras=[DEPTH])}) == 2


def test_a_quota_fills_an_export_with_depth_from_episodes_that_have_it(root, project, executor):
    named_but_absent(root)
    keys = {"source": {"folder": str(root)}, "cameras": [WRIST], "exports": [{"format": "cosmos", "depth": True}]}
    for seed in range(4):
        project.bare(executor, select={"episodes": 2, "seed": seed}, **keys)
        assert sorted(pq.read_table(project.export() / "episodes.parquet")["steps"].to_pylist()) == [55, 124]
