"""Publishing reads what has changed, and `verify` everything."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from molmo_assets.core.errors import DamageFound
from molmo_assets.formats import archives
from molmo_assets.formats.base import Check
from molmo_assets.formats.lerobot import numbering
from molmo_assets.io.tars import Damage
from molmo_assets.pipeline.exporting import owned_files, verify
from tests.support import truth
from tests.support.commands import cli
from tests.support.lerobot import Reader
from tests.support.village import QUICK, as_a_trainer_sees


class Watching:
    """Works in this process, and notes the files that are summed or read as a trainer would."""

    def __init__(self):
        self.summed, self.read, self.checks = set(), set(), []

    def map(self, function, tasks, **_):
        for task in tasks:
            if isinstance(task, Check):
                self.read.update(task.files)
                self.checks.append(task)
            elif function is verify._compare_all:
                self.summed.update(map(task[0].joinpath, task[1]))
            yield function(task)


def test_after_an_added_shard_only_its_files_are_read_and_no_tar_is_summed(project, village):
    keys = QUICK | {"exports": ["radym", "cosmos", "lerobot", {"format": "webdataset", "buffer": "3"}]}

    def data_files():
        return {path for path in project.home.glob("exports/*/*/train/**/*") if path.suffix in (".mp4", ".tar")}

    village(train=[[0], [1]])
    project.bare(Watching(), source={"max_shards": 1}, **keys)
    before = data_files()
    project.bare(watching := Watching(), **keys)
    added = data_files() - before
    assert {path.parts[len(project.home.parts) + 2] for path in added} == {"radym", "cosmos", "lerobot", "webdataset"}
    assert watching.read & data_files() == added
    assert watching.summed & data_files() == {path for path in added if path.suffix == ".mp4"}

    tar, *_ = project.export("webdataset").glob("*.tar")
    found, content = tar.stat(), bytearray(tar.read_bytes())
    content[512 + 700] ^= 1
    tar.write_bytes(content)
    os.utime(tar, ns=(found.st_atime_ns, found.st_mtime_ns))
    assert "its checksum has changed" in cli("verify", project.export("webdataset"), status=1).out


def test_a_tar_that_is_written_wrongly_is_not_published(project, village, monkeypatch):
    write_tar = archives.write_tar
    monkeypatch.setattr(archives, "write_tar", lambda path, members: write_tar(path, list(members)[1:]))
    village(train=[[0]])
    with pytest.raises(DamageFound, match="the member count in its names"):
        project.bare(Watching(), **QUICK, exports=[{"format": "webdataset", "buffer": "3"}])
    assert not project.status()["exports"][0]["up_to_date"]


def lerobot(version):
    return QUICK | {"exports": [{"format": "lerobot", "version": version, "video": "copy", "samples_per_file": 1}]}


def files_below(folder, *tops):
    return {path for top in tops for path in (folder / top).rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_lerobot_opens_only_the_rows_that_are_new_or_renumbered(project, village, monkeypatch, version):
    folder, opened, write = project.export("lerobot"), [], numbering._Writer._write
    monkeypatch.setattr(numbering._Writer, "_write", lambda *given: opened.append(given[1]) or write(*given))

    def publish(*shards):
        village(train=list(shards))
        opened.clear()
        project.bare(watching := Watching(), **lerobot(version))
        serials = Reader(folder).trace({truth.WRIST: truth.WRIST_PLACE})
        assert not cli("verify", folder, "--json").json["problems"]
        return serials, len(opened), len((watching.summed | watching.read) & files_below(folder, "videos"))

    assert publish([0], [1]) == ([1, 2, 4] * 2, 6, 6)
    assert publish([0], [1], [2]) == ([1, 2, 4] * 3, 3, 3)
    # The third shard's episodes move up, and its videos are the same files as before.
    assert publish([0], [3], [2]) == ([1, 2, 4] * 3, 6, 3)


@pytest.mark.parametrize("version", ["3.0", "2.1"])
@pytest.mark.parametrize("accident", ["rows swapped", "video deleted", "receipts lost", "receipt cut"])
def test_lerobots_numbered_files_are_watched_and_mended(project, village, executor, version, accident):
    village(train=[[0], [1]])
    project.bare(executor, **lerobot(version))
    folder, receipts = project.export("lerobot"), project.home / "state/recipes/mugs/batches"
    whole = truth.checksums(folder)
    if accident == "rows swapped":
        shutil.copyfile(*sorted(files_below(folder, "data"))[:2])
    elif accident == "video deleted":
        max(files_below(folder, "videos")).unlink()
    elif accident == "receipts lost":
        shutil.rmtree(receipts)
    else:
        next(receipts.rglob("*.outputs.json")).write_text("{")
    assert not project.status()["exports"][0]["up_to_date"]
    project.bare(executor, **lerobot(version))
    assert project.status()["exports"][0]["up_to_date"]
    assert truth.checksums(folder) == whole


def test_an_export_with_many_records_shrinks_to_what_a_fresh_home_has(project, village, executor, monkeypatch):
    monkeypatch.setattr(owned_files, "_NAMES_IN_A_RECORD", 3)
    village(train=[[0], [1], [2]])
    project.bare(executor, **lerobot("2.1"))
    assert len(list(project.home.glob("exports/mugs/lerobot/.placed/train/published*"))) == 6
    for name in ("mugs", "fresh"):
        project.bare(executor, name, source={"max_shards": 1}, **lerobot("2.1"))
    shrunk, fresh = (project.export("lerobot", name) for name in ("mugs", "fresh"))
    assert as_a_trainer_sees(shrunk.parent) == as_a_trainer_sees(fresh.parent)
    for name in ("mugs", "fresh"):
        assert len(list(project.home.glob(f"state/recipes/{name}/batches/*/*/*"))) == 12


def test_a_dropped_split_leaves_no_receipts(project, village, executor):
    village(train=[[0]], val=[[1]])
    for splits in (["train", "val"], ["train"]):
        project.bare(executor, source={"splits": splits}, **lerobot("3.0"))
        assert {path.parent.name for path in project.home.glob("state/recipes/mugs/batches/*/*/*")} == set(splits)


def test_decay_in_lerobots_listing_is_mended_when_publishing_trips_on_it(project, village):
    village(train=[[0], [1]])
    project.run(source={"max_shards": 1}, **lerobot("3.0"))
    listing = min(files_below(project.export("lerobot"), "meta/episodes"))
    whole, found = listing.read_bytes(), listing.stat()
    listing.write_bytes(whole[:4] + bytes(200) + whole[204:])
    os.utime(listing, ns=(found.st_atime_ns, found.st_mtime_ns))
    for private in project.export("lerobot").parent.glob(".train/.shards/*/episodes.json"):
        private.touch()  # The first shard is then checked again, though its rows stand.
    assert project.run(**lerobot("3.0"))["state"] == "up to date"
    assert listing.read_bytes() == whole


@pytest.mark.parametrize("key", ["video", "action"])
@pytest.mark.parametrize("cut", ["in a member", "after the last"])
def test_a_cosmos_tar_that_is_cut_is_named(project, village, key, cut):
    village(train=[[0]])
    project.bare(watching := Watching(), **QUICK)
    (tar,) = (path for path in watching.read if path.parent.name == key)
    with tarfile.open(tar) as whole:
        last = whole.getmembers()[-1]
    os.truncate(tar, last.offset_data + (1 if cut == "in a member" else last.size + -last.size % 512))
    (check,) = (each for each in watching.checks if tar in each.files)
    with pytest.raises(Damage, match=f"{key}/{tar.name} is cut off"):
        check.run()


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's count of bytes read")
def test_the_check_of_a_cosmos_tar_skips_the_pictures(project, village, monkeypatch):
    """Each video gets 4 MB of filler, in a box that readers pass over."""
    write_tar, filler = archives.write_tar, (4 << 20).to_bytes(4, "big") + b"free" + bytes((4 << 20) - 8)

    def padded(name, blob):
        (path := project.folder / name).write_bytes(blob.read() + filler * name.endswith(".mp4"))
        return name, blob.of_file(path)

    monkeypatch.setattr(archives, "write_tar", lambda path, members: write_tar(path, (padded(*m) for m in members)))
    village(train=[[0]])
    project.bare(watching := Watching(), **QUICK)
    (tar,) = (path for path in watching.read if path.parent.name == "video")
    (check,) = (each for each in watching.checks if tar in each.files)
    before = bytes_read()
    check.run()
    assert 0 < bytes_read() - before < tar.stat().st_size / 10
