import hashlib
import json
import shutil
import tarfile

import pytest

from molmo_assets.demo.packing import tar_bytes
from tests.support.commands import FLAGS, cli
from tests.support.disk import decay
from tests.support.truth import STORED, WRIST


def largest(folder):
    return max(
        (path for path in folder.rglob("*") if path.suffix in (".tar", ".mp4")), key=lambda path: path.stat().st_size
    )


@pytest.mark.parametrize("format", FLAGS)
def test_verify_names_a_missing_cut_or_altered_file_also_in_a_moved_export(exports, tmp_path, format):
    moved = shutil.copytree(exports / format, tmp_path / "moved")
    assert "all is well" in cli("verify", tmp_path).out
    victim = largest(moved)
    content = victim.read_bytes()
    for problem, damaged in {"altered": content[:-1] + b"!", "cut": content[:-1], "missing": None}.items():
        victim.write_bytes(damaged) if damaged else victim.unlink()
        found = cli("verify", moved, "--json", "--num-workers", 1, status=1).json["problems"]
        assert [(each["file"], each["problem"]) for each in found] == [(str(victim), problem)]


def without_a_member(path):
    with tarfile.open(path) as tar:
        return tar_bytes([(entry.name, tar.extractfile(entry).read()) for entry in tar][1:])


@pytest.mark.parametrize(
    ("format", "pattern", "message"),
    [
        ("cosmos", "*/action/*.tar", "at position 0, where"),
        ("webdataset", "*.tar", "the member count in its names"),
        ("radym", "views/0/rgb/*", "the number of frames is 124, but should be"),
        ("lerobot", f"videos/*{WRIST}/*/*", "it lacks frames at the times of the episode"),
    ],
)
def test_verify_reads_as_a_trainer_and_so_sees_what_checksums_cannot(
    exports, sample_houses, tmp_path, format, pattern, message
):
    copy = shutil.copytree(exports / format, tmp_path / "copy")
    victim = next(copy.glob(pattern))
    content = (
        without_a_member(victim) if victim.suffix == ".tar" else STORED[1].video(sample_houses, WRIST).read_bytes()
    )
    victim.write_bytes(content)
    document = json.loads((copy / "export.json").read_text())
    document["files"][victim.relative_to(copy).as_posix()] = {
        "bytes": len(content),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    (copy / "export.json").write_text(json.dumps(document))
    assert message in cli("verify", copy, status=1).out


def test_verify_of_something_else(tmp_path):
    assert "is not a folder" in cli("verify", tmp_path / "none", status=2).err
    assert "export.json is missing" in cli("verify", tmp_path, status=1).err
    (tmp_path / "export.json").write_text("{")
    assert "export.json: it is damaged" in cli("verify", tmp_path, status=1).out


def test_a_file_that_fails_verify_is_rebuilt_by_the_next_run(hub, project, executor):
    project.bare(executor, source={"parts": [1]})
    content = (victim := largest(project.export())).read_bytes()
    decay(victim)
    cli("verify", project.export(), status=1)
    assert project.status()["state"] != "up to date"
    assert (project.run(source={"parts": [1]})["state"], victim.read_bytes()) == ("up to date", content)


def test_verify_sees_strays_a_split_without_its_listing_and_a_stale_root(exports, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(exports / "radym", tmp_path / "out" / split)
    (tmp_path / "out/val/export.json").unlink()
    (tmp_path / "out/train/views/0/rgb/from-val.mp4").touch()
    found = cli("verify", tmp_path / "out", "--json", status=1).json["problems"]
    assert [(each["problem"], each["file"].rpartition("/")[2]) for each in found] == [
        ("unlisted", "from-val.mp4"),
        ("missing", "export.json"),
    ]
    assert "has moved" in cli("verify", shutil.copytree(exports / "cosmos", tmp_path / "moved")).err
