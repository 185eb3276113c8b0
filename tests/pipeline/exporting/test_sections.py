"""After one shard changes, publishing copies the other sections' share of the listing."""

import json
import os
import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from molmo_assets.core.errors import DamageFound
from molmo_assets.formats.lerobot import numbering
from molmo_assets.io import export_file
from molmo_assets.pipeline.exporting import results, sections
from tests.support import truth
from tests.support.commands import cli
from tests.support.village import QUICK, as_a_trainer_sees

EXPORTS = {
    "radym": {"format": "radym"},
    "cosmos": {"format": "cosmos", "group_by": ["robot"]},
    "webdataset": {"format": "webdataset", "buffer": "3"},
    "lerobot": {"format": "lerobot", "video": "copy", "samples_per_file": 2},
    "lerobot-2.1": {"format": "lerobot", "video": "copy", "version": "2.1"},
}


def keys(name):
    return QUICK | {"exports": [EXPORTS[name] | {"name": "x"}]}


@pytest.fixture
def a_section_a_shard(monkeypatch):
    monkeypatch.setattr(sections, "SHARDS_IN_A_SECTION", 1)


def summary(folder):
    document = json.loads((folder / "export.json").read_text())
    groups = [[group[key] for key in ("folder", "tasks", "objects")] for group in document["groups"]]
    means = [value for group in document["groups"] for stats in group["stats"].values() for value in stats["mean"]]
    counts = [each["counts"] | {"bytes": None} for each in (document, *document["groups"])]
    return (groups, counts, document["warnings"], sorted(document["files"])), means


@pytest.mark.parametrize("name", EXPORTS)
def test_an_added_shard_reads_no_other_result_and_no_listing(project, village, executor, monkeypatch, name):
    village(train=[[0], [1], [2]])
    project.bare(executor, "whole", **keys(name))
    monkeypatch.setattr(sections, "SHARDS_IN_A_SECTION", 1)
    project.bare(executor, source={"max_shards": 2}, **keys(name))
    read, read_document = [], results.read_document
    with monkeypatch.context() as watching:
        watching.setattr(results, "read_document", lambda path: read.append(path.name) or read_document(path))
        watching.setattr(export_file, "read_listing", read.append)
        project.bare(executor, **keys(name))
    assert set(read) == {"00002.result.json"}

    grown, whole = project.export("x"), project.export("x", "whole")
    (facts, means), (wanted_facts, wanted_means) = summary(grown), summary(whole)
    assert (facts, means) == (wanted_facts, pytest.approx(wanted_means))
    assert pq.read_table(grown / "episodes.parquet").equals(pq.read_table(whole / "episodes.parquet"))
    listed = json.loads((grown / "export.json").read_text())
    assert listed["counts"]["bytes"] == sum((grown / file).stat().st_size for file in listed["files"])
    assert (listed["counts"]["episodes"], cli("verify", grown, "--json").json["problems"]) == (9, [])


@pytest.mark.parametrize("version", ["lerobot", "lerobot-2.1"])
def test_the_indexes_of_an_unchanged_section_follow_a_renumbering(
    project, village, executor, a_section_a_shard, version
):
    for shards in ([[0], [1], [2]], [[0], [3, 4], [2]]):
        village(train=shards)
        project.bare(executor, **keys(version))
    rows = pq.read_table(project.export("x") / "episodes.parquet").sort_by("episode_index")
    assert rows["shard_id"].to_pylist() == [0] * 3 + [2] * 3 + [1] * 6
    for row in rows.to_pylist():
        assert row["episode_index"] in pq.read_table(project.export("x") / row["files"][0])["episode_index"].to_pylist()


def flip_in_the_middle(path):
    found, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))


@pytest.mark.parametrize("ending", ["bin", "json"])
@pytest.mark.parametrize("harm", [os.remove, flip_in_the_middle])
def test_a_damaged_section_is_written_again(project, village, executor, harm, ending):
    village(train=[[0], [1]])
    project.bare(executor, **keys("radym"))
    whole, kept = truth.checksums(project.export("x")), sorted(project.home.glob(f"state/**/sections/**/*.{ending}"))
    contents = [path.read_bytes() for path in kept]
    for path in kept:
        harm(path)
    (project.export("x") / "export.json").unlink()
    project.bare(executor, **keys("radym"))
    assert truth.checksums(project.export("x")) == whole
    assert (len(kept), [path.read_bytes() for path in kept]) == (2, contents)


def test_sections_go_with_their_shards(project, village, executor, a_section_a_shard):
    village(train=[[0], [1]], val=[[6]])
    for source, files in (({"splits": ["train", "val"]}, 12), ({"max_shards": 1}, 4)):
        project.bare(executor, source=source, **keys("radym"))
        assert len(list(project.home.glob("state/recipes/mugs/sections/x/*/*"))) == files


@pytest.mark.parametrize("then", [[[0]], [[0], [3]]], ids=["dropped", "redone"])
@pytest.mark.parametrize("lost", ["the record", "the record, and after a publishing the listing"])
def test_a_shard_whose_record_was_lost_leaves_no_files_behind(project, village, executor, lost, then):
    village(train=[[0], [1]])
    project.bare(executor, **keys("radym"))
    next(project.export("x").parent.glob(".placed/train/*-00001.json")).unlink()
    if lost != "the record":
        (project.export("x") / "episodes.parquet").unlink()
        project.bare(executor, **keys("radym"))
        (project.export("x") / "export.json").unlink()
    village(train=then)
    for name in ("mugs", "fresh"):
        project.bare(executor, name, **keys("radym"))
    assert as_a_trainer_sees(project.export("x").parent) == as_a_trainer_sees(project.export("x", "fresh").parent)


def test_a_record_that_names_a_file_outside_removes_nothing_there(project, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, source={"max_shards": 1}, **keys("radym"))
    outside = shutil.copy(project.export("x") / "export.json", project.export("x").parent / "notes.json")
    record = {"format_version": 1, "shard": None, "files": ["../notes.json", str(outside)], "retired": {}}
    (project.export("x").parent / ".placed/train/other.json").write_text(json.dumps(record, indent=1))
    project.bare(executor, **keys("radym"))
    assert outside.exists()


@pytest.mark.parametrize("version", ["lerobot", "lerobot-2.1"])
def test_wrong_numbers_in_an_added_shard_are_not_published(project, village, executor, monkeypatch, version):
    def from_zero(*given, numbered=numbering._Writer._numbered_rows):
        rows = numbered(*given)
        return rows.set_column(rows.column_names.index("index"), "index", pc.subtract(rows["index"], rows["index"][0]))

    village(train=[[0], [1]])
    project.bare(executor, source={"max_shards": 1}, **keys(version))
    monkeypatch.setattr(numbering._Writer, "_numbered_rows", from_zero)
    with pytest.raises(DamageFound, match="its index column does not match"):
        project.bare(executor, **keys(version))


def test_rows_that_lerobot_would_load_though_no_episode_has_them_are_not_published(project, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, source={"max_shards": 1}, **keys("lerobot"))
    rows = project.export("x") / "data/chunk-000"
    copy = shutil.copytree(rows, rows.with_name("backup"))
    assert not project.status()["exports"][0]["up_to_date"]
    project.bare(executor, source={"max_shards": 1}, **keys("lerobot"))
    assert not list(copy.iterdir())

    shutil.copy(rows / "file-000.parquet", rows / "._file-000.parquet")
    with pytest.raises(DamageFound, match=r"\._file-000.parquet belongs to no episode"):
        project.bare(executor, **keys("lerobot"))
