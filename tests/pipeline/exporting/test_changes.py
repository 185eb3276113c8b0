"""Publishing reads what has changed, and `verify` everything."""

import os

import pytest

from molmo_assets.core.errors import DamageFound
from molmo_assets.formats import archives
from molmo_assets.formats.base import Check
from molmo_assets.pipeline.exporting import verify
from tests.support.commands import cli
from tests.support.village import QUICK


class Watching:
    """Works in this process, and notes the files that are summed or read as a trainer would."""

    def __init__(self):
        self.summed, self.read = set(), set()

    def map(self, function, tasks, **_):
        for task in tasks:
            if isinstance(task, Check):
                self.read.update(task.files)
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
