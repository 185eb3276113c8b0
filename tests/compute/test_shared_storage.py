import os
import time

from molmo_assets.files import write_bytes

NO_SUCH_PID = 4_200_000


def test_another_machines_unfinished_file_is_left_until_it_is_a_day_old(tmp_path, monkeypatch):
    theirs = tmp_path / f".a.{NO_SUCH_PID}-0badcafe-123abc.partial"
    theirs.touch()
    os.utime(theirs, (0, 0))  # As a new hard link to an old video is.
    write_bytes(tmp_path / "a", b"one")
    assert theirs.exists()
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    write_bytes(tmp_path / "a", b"two")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
