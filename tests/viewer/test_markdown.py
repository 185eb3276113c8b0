"""Read back by markdown-it, which rich brings."""

import base64
import io
import re

import av
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from molmo_assets.video.types import Clip
from molmo_assets.viewer.contact_sheet import contact_sheet
from molmo_assets.viewer.markdown import action_ranges, as_text, length_histogram, table
from tests.support.truth import FRANKA_TRAIN, STORED, WRIST, WRIST_PLACE, decode, read_mark

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"[]()!<>|\\`*_~#&;:@-=+.1 \n\t", "http://", "www.", "WWW.", "a", "é", "&amp;", "<b>", "![a](b)", "a@b.c"]
hostile = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def cells(markdown):
    """Row by row: each cell's text, or its picture."""
    rows = []
    for token in MARKDOWN.parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            if [child.type for child in token.children] == ["image"]:
                content = base64.b64decode(token.children[0].attrs["src"].split(",")[1])
                rows[-1].append(np.array(Image.open(io.BytesIO(content)).convert("RGB")))
            else:
                assert {child.type for child in token.children} <= {"text"}
                rows[-1].append("".join(child.content for child in token.children))
    return rows


@given(hostile)
@example("a \\| b \\\\| c\\")
@example("http://a.b www.a.b a@b.c")
def test_any_text_reads_back_as_itself_and_holds_no_bare_address(text):
    (head, row) = cells(table([text, "b"], [[text, "end"]]))
    assert head[0] == row[0]
    assert [row[0].replace("\u2060", ""), row[1]] == [" ".join(text.split()), "end"]
    assert not re.search(r"://|www\.|[^\u2060]@", row[0], re.IGNORECASE)
    alone = [token.type for token in MARKDOWN.parse(as_text(text))]
    assert alone in ([], ["paragraph_open", "inline", "paragraph_close"])


def test_cells_show_numbers_plainly_and_hidden_characters_by_their_codes():
    rows = [[1234567, np.float32(0.123456), -25000.4, None, True, "a\u202eb\0\ud800"]]
    assert cells(table(list("abcdef"), rows))[1] == [
        "1,234,567",
        "0.1235",
        "-25,000",
        "",
        "True",
        r"a\u202eb\x00\ud800",
    ]


@given(st.lists(st.integers(0, 5000) | st.integers(50, 60), min_size=1, max_size=200))
def test_the_histogram_counts_each_episode_once_in_its_range(lengths):
    markdown = length_histogram([None, *lengths])
    rows = cells(markdown)[1:]
    for label, count, bar in rows:
        ends = [int(end) for end in label.split(" to ")]
        assert int(count) == sum(ends[0] <= length <= ends[-1] for length in lengths)
        assert bool(bar) == bool(int(count))
    assert sum(int(row[1]) for row in rows) == len(lengths)
    assert len(markdown) < 1000  # Dagster hides longer markdown behind a link.


def test_nothing_to_show_is_a_sentence():
    assert length_histogram([None]) == contact_sheet([]) == "No episodes."


def test_action_ranges_are_those_of_the_stored_actions(finished):
    group = finished.document()["groups"][0]
    head, *rows = cells(action_ranges(group["action_names"], group["stats"]["action"]))
    actions = np.vstack([STORED[serial].actions(finished.home / "raw") for serial in FRANKA_TRAIN])
    assert [row[0] for row in rows] == [*(f"arm_{n}" for n in range(7)), "gripper_0"]
    for name in ("min", "mean", "max"):
        shown = [float(row[head.index(name)]) for row in rows]
        assert shown == pytest.approx(getattr(actions, name)(axis=0), rel=1e-3)


def marks_in(strip):
    width = (strip.shape[1] + 2) // 3
    return [read_mark(strip[:, start : start + width - 2]) for start in range(0, strip.shape[1], width)]


def write_video(path, pictures, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 15, {"preset": "veryfast", **options})
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode(None))
    return path


def test_the_sheet_puts_frames_from_first_to_last_beside_their_own_caption(sample_houses):
    serials = range(1, 9)
    sheet = contact_sheet((Clip(STORED[n].video(sample_houses, WRIST)), f"[serial]({n})") for n in serials)
    rows = cells(sheet)[1:]
    assert len(rows) == 6
    for serial, (strip, caption) in zip(serials, rows, strict=False):
        last = STORED[serial].motion.steps - 1
        assert caption == f"[serial]({serial})"
        assert marks_in(strip) == [(serial, WRIST_PLACE, step) for step in (0, round(last / 2), last)]


def test_skipping_to_keyframes_gives_the_same_frames(sample_houses, tmp_path):
    video = write_video(tmp_path / "a.mp4", decode(STORED[1].video(sample_houses, WRIST)), g="12")
    assert [mark[2] for mark in marks_in(cells(contact_sheet([(Clip(video), None)]))[1][0])] == [0, 62, 123]


def test_the_sheet_stays_small_for_noise_and_long_captions(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (4, 78, 136, 1), np.uint8).repeat(3, axis=-1) * 255
    sheet = contact_sheet([(Clip(write_video(tmp_path / "a.mp4", noise)), "|界" * 5000)] * 6)
    assert len(sheet.encode()) < 25_000
    assert [(row[0].ndim, row[1][-1]) for row in cells(sheet)[1:]] == [(3, "…")] * 6


def test_a_bad_video_costs_only_its_own_row(sample_houses, tmp_path):
    good = STORED[5].video(sample_houses, WRIST)
    content = good.read_bytes()
    (tmp_path / "cut.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "zeroed.mp4").write_bytes(
        content[:48] + bytes(content.rindex(b"moov") - 52) + content[content.rindex(b"moov") - 4 :]
    )
    (tmp_path / "empty.mp4").touch()
    videos = [tmp_path / name for name in ("cut.mp4", "zeroed.mp4", "empty.mp4", "[gone](x).mp4", ".")]
    *bad, last = cells(contact_sheet((Clip(video), "a") for video in (*videos, good)))[1:]
    assert [row[0].startswith("No frames: ") for row in bad] == [True] * 5
    assert marks_in(last[0])[0] == (5, WRIST_PLACE, 0)
