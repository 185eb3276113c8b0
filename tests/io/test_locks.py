"""File systems without locks. No test can mount one, so the system call answers as they do."""

import errno
import fcntl
import os
import re
import sqlite3
import tempfile
from pathlib import Path

import pytest
from filelock import Timeout

import molmo_assets
from molmo_assets.core.errors import FatalError
from molmo_assets.defs.instance import open_instance
from molmo_assets.io.home import Home
from molmo_assets.io.hub.retries import SharedBudget
from molmo_assets.video.gpu import devices as gpus
from tests.support.commands import cli

CAUSE = "its file system cannot lock files.*local disk"


def refuse(monkeypatch, code, call="flock"):
    def refused(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, call, refused)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_lack_of_locks_is_named_with_its_file(tmp_path, monkeypatch, code):
    refuse(monkeypatch, code)
    with pytest.raises(FatalError, match=f"{tmp_path}/state/locks/any.lock: {CAUSE}"), Home(tmp_path).lock("any"):
        pass
    with pytest.raises(FatalError, match=f"{tmp_path}/hub.lock: {CAUSE}"):
        SharedBudget(tmp_path / "hub.json", 5).spend()


def test_commands_say_so_and_do_not_blame_permissions(house, project, tmp_path, monkeypatch):
    refuse(monkeypatch, errno.ENOLCK)
    for command in (
        ("run", project.recipe(source={"folder": str(house)}), "--home", project.home),
        ("convert", house, tmp_path / "out", "--format", "cosmos"),
    ):
        said = " ".join(cli(*command, status=1).err.split())
        assert re.search(CAUSE, said) and "permissions" not in said


def test_a_home_that_was_copied_to_where_flock_is_missing_does_not_wait_for_ever(tmp_path, monkeypatch):
    with Home(tmp_path).lock("any"):
        pass
    (tmp_path / "state/locks/any.lock").touch()  # Some releases of filelock remove it.
    refuse(monkeypatch, errno.ENOSYS)
    with pytest.raises(FatalError, match=CAUSE):
        Home(tmp_path).lock("any").acquire(timeout=5)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_new_folder_without_flock_still_keeps_two_holders_apart(tmp_path, monkeypatch):
    refuse(monkeypatch, errno.ENOSYS)
    for _ in range(2):
        with Home(tmp_path).lock("any"), pytest.raises(Timeout):
            Home(tmp_path).lock("any").acquire(blocking=False)


def test_a_database_that_cannot_be_locked_is_not_called_damaged(tmp_path, monkeypatch):
    def refused(*_, **__):
        raise sqlite3.OperationalError("disk I/O error")

    refuse(monkeypatch, errno.ENOSYS, "lockf")
    monkeypatch.setattr(sqlite3.dbapi2, "connect", refused)
    with pytest.raises(FatalError, match=CAUSE), open_instance(Home(tmp_path)):
        pass


def test_gpus_are_shared_out_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    refuse(monkeypatch, errno.ENOLCK)
    assert [gpus._seat.__wrapped__(pid)[0] for pid in (70, 71)] == [70, 71]


def test_no_module_makes_a_lock_of_another_kind():
    sources = {path.name: path.read_text() for path in Path(molmo_assets.__file__).parent.rglob("*.py")}
    makers = [name for name, text in sources.items() if "FileLock(" in text and name != "locks.py"]
    assert makers and all("from molmo_assets.io.locks import FileLock" in sources[name] for name in makers)
