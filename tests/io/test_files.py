import os
import subprocess
import sys
import time

import pytest

from molmo_assets.io.files import replacing, write_bytes


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_bytes(tmp_path / "a", b"old")
    with pytest.raises(RuntimeError), replacing(tmp_path / "a") as partial:
        partial.write_bytes(b"ne")
        raise RuntimeError
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    code = (
        "import os, sys, pathlib; from molmo_assets.io.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as p: p.write_text('ha'); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=False)
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    write_bytes(tmp_path / "a", b"whole")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_large_folder_is_not_listed_again_for_each_file(tmp_path, monkeypatch):
    for number in range(600):
        (tmp_path / str(number)).touch()
    code = "import sys, pathlib; from molmo_assets.io.files import *; temporary_name(pathlib.Path(sys.argv[1])).touch()"
    subprocess.run([sys.executable, "-c", code, tmp_path / "last"], check=True)
    listed, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
        for name in ("first", "second", "last"):
            write_bytes(tmp_path / name, b"whole")
    assert (listed, len(list(tmp_path.iterdir()))) == ([tmp_path], 603)


def test_another_machines_unfinished_file_is_left_until_it_is_a_day_old(tmp_path, monkeypatch):
    no_such_pid = 4_200_000
    theirs = tmp_path / f".a.{no_such_pid}-0badcafe-123abc.partial"
    theirs.touch()
    os.utime(theirs, (0, 0))  # As a new hard link to an old video is.
    write_bytes(tmp_path / "a", b"one")
    assert theirs.exists()
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    write_bytes(tmp_path / "a", b"two")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
