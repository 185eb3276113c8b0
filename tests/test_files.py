import os
import subprocess
import sys

import pytest

from molmo_assets.documents import read_document, write_document
from molmo_assets.errors import FatalError
from molmo_assets.files import replacing, write_bytes


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_bytes(tmp_path / "a", b"old")
    with pytest.raises(RuntimeError), replacing(tmp_path / "a") as partial:
        partial.write_bytes(b"ne")
        raise RuntimeError
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    code = (
        "import os, sys, pathlib; from molmo_assets.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as p: p.write_text('ha'); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=False)
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    write_bytes(tmp_path / "a", b"whole")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_documents_carry_a_version_and_a_newer_one_is_refused(tmp_path):
    write_document(tmp_path / "a.json", {"x": 1})
    assert read_document(tmp_path / "a.json") == {"x": 1}
    (tmp_path / "a.json").write_text('{"format_version": 99}')
    with pytest.raises(FatalError, match=r"a\.json has format version 99.*Upgrade"):
        read_document(tmp_path / "a.json")


@pytest.mark.parametrize("content", ["", "{", "[]", "{}"])
def test_a_damaged_document_counts_as_absent(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert read_document(tmp_path / "a.json") is None


def test_a_large_folder_is_not_listed_again_for_each_file(tmp_path, monkeypatch):
    for number in range(600):
        (tmp_path / str(number)).touch()
    code = "import sys, pathlib; from molmo_assets.files import *; temporary_name(pathlib.Path(sys.argv[1])).touch()"
    subprocess.run([sys.executable, "-c", code, tmp_path / "last"], check=True)
    listed, listdir = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
        for name in ("first", "second", "last"):
            write_bytes(tmp_path / name, b"whole")
    assert (listed, len(list(tmp_path.iterdir()))) == ([tmp_path], 603)
