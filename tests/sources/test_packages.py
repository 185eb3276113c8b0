import random
import tarfile

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.demo.packing import tar_bytes
from molmo_assets.sources.molmobot import packages
from molmo_assets.sources.molmobot.packages import BadPackage, Slice, members
from molmo_assets.sources.packages import Package

FILES = [("house_1/a.h5", b"text " * 3000), ("house_1/b.mp4", random.Random(0).randbytes(300_000)), ("house_1/c", b"")]
TAR = tar_bytes(FILES)


def unpack(content, chunk=70_001):
    package = Package("C", "train", "house_1.tar.zst", 3, 0, len(content), 1000, 0)
    chunks = (content[start : start + chunk] for start in range(0, len(content), chunk))
    return [(str(m.path), b"".join(m.chunks())) for m in members(package, Slice(chunks, 0).select(0, len(content)))]


def special(name, kind=tarfile.REGTYPE, size=0):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.size = kind, "elsewhere", size
    return zstandard.compress(header.tobuf() + bytes(1024))


@pytest.mark.parametrize("frames", [[TAR], [TAR[:5000], TAR[5000:]], [TAR.rstrip(b"\0") + bytes(1024)]])
def test_a_whole_package_gives_its_files(frames):
    assert unpack(b"".join(map(zstandard.compress, frames))) == FILES


@pytest.mark.parametrize("content", [b"", zstandard.compress(b""), zstandard.compress(tar_bytes([]))])
def test_an_empty_package_gives_none(content):
    assert unpack(content) == []


@given(st.booleans(), st.integers(1, 40) | st.integers(1, 300_000))
def test_a_frame_cut_anywhere_is_noticed(checksum, lost):
    content = zstandard.ZstdCompressor(write_checksum=checksum).compress(TAR)
    with pytest.raises(BadPackage, match=r"part0/house_1\.tar\.zst in C/train_shards/00003\.tar is cut off or damaged"):
        unpack(content[:-lost])


def test_a_frame_cut_exactly_between_two_files_is_noticed():
    compressor = zstandard.ZstdCompressor().compressobj()
    first_file = compressor.compress(TAR[: 512 + 15_360]) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    with pytest.raises(BadPackage, match="cut off"):
        unpack(first_file)


def test_a_damaged_tar_header_is_not_taken_for_the_end():
    damaged = bytearray(TAR)
    damaged[512 + 15_360 + 10] ^= 1
    with pytest.raises(BadPackage, match="does not end cleanly"):
        unpack(zstandard.compress(damaged))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (special("/etc/motd"), "outside its folder"),
        (special("house_1/../../up"), "outside its folder"),
        (special("house_1/soft", tarfile.SYMTYPE), "a link"),
        (special("house_1/hard", tarfile.LNKTYPE), "a link"),
        (special("house_1/pipe", tarfile.FIFOTYPE), "special file"),
        (special("house_1/\x1b[2J"), "not a usable file name"),
        (special("header", tarfile.XHDTYPE, 1 << 30), "a header claims"),
        (zstandard.compress(tar_bytes([("a", b"1"), ("./a", b"2")])), "twice"),
        (b"not zstd at all", "cut off or damaged"),
    ],
)
def test_an_unsafe_member_is_refused(content, cause):
    with pytest.raises(BadPackage, match=cause):
        unpack(content)


def test_a_package_that_inflates_past_its_limit_is_refused(monkeypatch):
    monkeypatch.setattr(packages, "MIN_INFLATION_LIMIT", 2 << 20)
    with pytest.raises(BadPackage, match="inflates past its limit of 2 MiB"):
        unpack(zstandard.compress(tar_bytes([("zeros", bytes(3 << 20))])))
