"""Damaged input to each parser gives a result or one of our errors. STRESS multiplies the examples."""

import io
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, UsageError
from molmo_assets.demo.packing import tar_bytes
from molmo_assets.formats.webdataset.buffers import Buffer
from molmo_assets.io import tars
from molmo_assets.io.documents import document_bytes, parse_document
from molmo_assets.io.storage import Location
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.checks import describe_file, judge_episode
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.sources.molmobot.packages import BadPackage, Slice, members
from molmo_assets.sources.packages import Package
from molmo_assets.validation.checks import Rules
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.types import Clip
from tests.recipe.test_reading import EVERY_KEY
from tests.support.stress import scaled
from tests.support.truth import STORED, WRIST

fuzzing = settings(max_examples=scaled(80, 4000))
FILES = {"house_1/trajectories.h5": b"rows" * 200, f"house_1/{'long' * 30}.mp4": b"frames"}
SYNTAX = [*(bytes([each]) for each in b"\0\xff\n\t :-[]{},&*!\"'"), b"NaN", b"1e999", b"null", b"[[1]]", b"9" * 30]
PIECES = st.sampled_from(SYNTAX) | st.binary(max_size=4)
EDITS = st.lists(st.tuples(st.integers(0, 1 << 20), st.none() | st.integers(0, 6), PIECES), min_size=1, max_size=3)


def damaged(content, edits):
    """Each edit puts a piece in place of a few bytes; None stands for as many as the piece has."""
    content = bytearray(content)
    for place, cut, piece in edits:
        start = place * 7919 % (len(content) + 1)
        content[start : start + (len(piece) if cut is None else cut)] = piece
    return bytes(content)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "input"


@fuzzing
@given(EDITS, st.integers(0, 50))
def test_buffer_strings(edits, frames):
    try:
        buffer = Buffer.parse(damaged(b"12s5pf2cf1_cl1_pad", edits).decode(errors="replace"))
    except UsageError as error:
        assert str(error).startswith("buffer:")
    else:
        assert all(0 < len(window) <= (buffer.length or len(window)) for window in buffer.windows(frames))


@fuzzing
@given(EDITS)
def test_recipes(scratch, edits):
    scratch.write_bytes(damaged(EVERY_KEY.encode(), edits))
    try:
        assert read_recipe(scratch).name
    except UsageError as error:
        assert str(error).startswith(str(scratch))


@fuzzing
@given(EDITS)
def test_receipts(edits):
    fields = {"fingerprint": "abc123", "counts": {"valid": 14}}
    found = parse_document(damaged(document_bytes(fields), edits[:1]), "receipt")
    assert found in (None, fields)


@fuzzing
@given(EDITS, st.sampled_from(["actions/joint_pos", "obs/agent/qpos", "obs/agent/qvel"]), st.integers(0, 3))
def test_json_rows(sample_houses, scratch, edits, column, row):
    scratch.write_bytes(STORED[5].h5(sample_houses).read_bytes())
    with h5py.File(scratch, "r+") as h5:
        rows = h5[f"traj_1/{column}"]
        text = damaged(rows[row].tobytes().rstrip(b"\0"), edits)[: rows.shape[1]]
        rows[row] = np.frombuffer(text.ljust(rows.shape[1], b"\0"), np.uint8)
    file, rules = BatchFile(scratch, "config", "train", 0, "house_7"), Rules(video=None)
    verdict = judge_episode(file, describe_file(file, rules).episodes[1], rules, measured=True)
    assert verdict.reason in (None, "row_unreadable", "not_finite", "empty_action", "state_missing")


@fuzzing
@given(EDITS, st.booleans())
def test_package_members(edits, is_compressed_first):
    tar, compress = tar_bytes(FILES.items())[:4608], zstandard.ZstdCompressor(write_checksum=True).compress
    content = damaged(compress(tar), edits) if is_compressed_first else compress(damaged(tar, edits))
    package = Package("config", "train", "house_1.tar.zst", 0, 0, len(content), len(tar), 0)
    try:
        found = {
            each.path: b"".join(each.chunks())
            for each in members(package, Slice(iter([content]), 0).select(0, len(content)))
        }
    except BadPackage as error:
        assert package.name in str(error)
    else:
        assert not any(path.is_absolute() or ".." in path.parts for path in found)
        assert not is_compressed_first or list(found.values()) == list(FILES.values())


@fuzzing
@given(EDITS)
def test_the_loaders_tar_headers(scratch, edits):
    scratch.write_bytes(content := damaged(tar_bytes(FILES.items())[:4608], edits))
    tar = tars.open_tar(Location.of(scratch))
    try:
        found = [(member.offset, member.size) for member in tars.members(tar)]
    except MolmoAssetsError as error:
        assert str(scratch) in str(error)
    else:
        with tarfile.open(fileobj=io.BytesIO(content)) as theirs:
            assert found[0] == (theirs.firstmember.offset_data, theirs.firstmember.size)
    finally:
        tar.rest()


@fuzzing
@given(EDITS)
@example([(79982, None, b" ")])  # A frame of 500 MB, which FFmpeg reports as a lack of memory.
def test_mp4_boxes(sample_houses, edits):
    video = STORED[5].video(sample_houses, WRIST).read_bytes()
    start = video.rindex(b"moov") - 4
    clip = Clip(Path("house/video.mp4"), video[:start] + damaged(video[start:], edits))
    try:
        check_bitstream(clip)
        assert probe(clip).frames <= STORED[5].motion.steps
    except BadEpisode as why:
        assert why.reason in ("video_unreadable", "video_damaged", "video_rotated")
