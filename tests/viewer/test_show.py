"""What `show` finds and says, without a browser."""

import io
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import requests
import zstandard

from tests.support.commands import cli
from tests.support.editing import edit, replace
from tests.support.hubs import REPO
from tests.support.pages import change_row, copy_of, id_of, show
from tests.support.ticks import Daemon
from tests.support.truth import SHOULDER, STORED, WRIST, decode, read_joint_mark, read_mark
from tests.support.village import QUICK


@pytest.fixture
def copy(finished, tmp_path):
    return copy_of(finished, tmp_path)


@pytest.fixture
def bare(copy):
    """Without raw files, which makes it quick."""
    shutil.rmtree(copy.home / "raw")
    return copy


def names_in(path):
    with tarfile.open(path) as tar:
        return tar.getnames()


@pytest.mark.parametrize("serial", [5, 6])
def test_the_byte_range_holds_the_episode_though_parts_repeat_its_house(bare, sample_repo, tmp_path, serial):
    lineage = show(bare, serial, tmp_path)["lineage"]
    assert (lineage["source"], lineage["commit"]) == (REPO, bare.document()["source"]["commit"])
    package = (sample_repo / lineage["shard"]).read_bytes()[lineage["offset"] :][: lineage["size"]]
    with tarfile.open(fileobj=io.BytesIO(zstandard.decompress(package, 2**26))) as tar:
        video = tar.extractfile(f"house_7/{STORED[serial].video(tmp_path, WRIST).name}").read()
    assert read_mark(decode(video)[0])[0] == serial
    assert f"{lineage['offset']}-{lineage['offset'] + len(package) - 1} (" in (tmp_path / "page.html").read_text()


def test_lineage_lists_exactly_the_export_files_that_hold_the_episode(finished, bare, tmp_path):
    key = id_of(bare, 5)
    listed = {each["export"]: set(each["files"]) for each in show(bare, 5, tmp_path)["lineage"]["exports"]}

    def holding(export, pattern, holds):
        folder = finished.export(export)
        return {path.relative_to(folder).as_posix() for path in folder.rglob(pattern) if holds(path)}

    for export in ("cosmos", "webdataset"):
        assert listed[export] == holding(export, "*.tar", lambda path: key in "".join(names_in(path))) != set()
    assert listed["radym"] == holding("radym", "*.*", lambda path: key in path.name)
    videos = holding("lerobot", "file-*.mp4", lambda path: 5 in {read_mark(frame)[0] for frame in decode(path)})
    rows = holding(
        "lerobot",
        "data/*/*.parquet",
        lambda path: 5 in {read_joint_mark(row[0])[0] for row in pq.read_table(path)["action"].to_pylist()},
    )
    assert len(videos) == len(rows) == 1
    assert {name for name in listed["lerobot"] if not name.startswith("meta/")} == videos | rows


def test_an_export_that_left_a_valid_episode_out_says_why(bare, tmp_path):
    exports = {each["export"]: each for each in show(bare, 2, tmp_path)["lineage"]["exports"]}
    assert exports["webdataset"]["files"] == []
    assert "give no window" in exports["webdataset"]["left_out"]
    assert exports["cosmos"]["left_out"] is None


def test_a_prefix_a_key_or_a_member_name_finds_the_episode(finished, bare, tmp_path):
    key = id_of(bare, 5)
    members = [name for path in finished.home.glob("exports/**/*.tar") for name in names_in(path) if key in name]
    keys = {name.partition(".")[0] for name in members}
    assert len(keys) == 2
    for name in (key[:8], key.upper(), *keys, members[0], members[-1], f"views/0/rgb/{key}.mp4"):
        report = show(bare, name, tmp_path)
        assert (report["episode_id"], len(report["warnings"])) == (key, 1)
    assert f"No export has a sample {key}-0099" in show(bare, f"{key}-0099", tmp_path)["warnings"][-1]


def test_a_lerobot_index_finds_its_episode(bare, tmp_path):
    def shown(index, status=0):
        flags = "--export", bare.export("lerobot"), "--index", index, "--out", tmp_path / "page.html", "--json"
        return cli("show", *flags, "--home", bare.home, status=status).json

    last = pq.read_table(max(bare.export("lerobot").glob("meta/episodes/*/*"))).to_pylist()[-1]
    assert shown(last["episode_index"])["episode_id"] == last["episode_id"]
    assert str(bare.export("lerobot")) in shown(last["episode_index"] + 1, status=2)["error"]


def test_the_commit_and_the_range_belong_together_after_a_new_snapshot(project, town, village, executor, tmp_path):
    village(train=[[0, 2]])
    project.bare(executor, exports=[], **QUICK)
    commit = village(train=[[2, 0]])
    assert Daemon(project.folder / "mugs.yaml", project.home, project.instance).materialize("hub_snapshot").success
    episode = next(row["episode_id"] for row in project.catalog() if row["house"] == "house_0")
    lineage = show(project, episode, tmp_path)["lineage"]
    shard = requests.get(f"{town.endpoint}/datasets/{REPO}/resolve/{commit}/{lineage['shard']}", timeout=30).content
    package = zstandard.decompress(shard[lineage["offset"] :][: lineage["size"]], 2**26)
    with tarfile.open(fileobj=io.BytesIO(package)) as tar:
        assert (lineage["commit"], {name.partition("/")[0] for name in tar.getnames()}) == (commit, {"house_0"})


def test_a_name_that_finds_no_one_episode_is_a_usage_error(bare, tmp_path):
    change_row(bare, 1, episode_id="abc0000000000001")
    change_row(bare, 6, episode_id="abc0000000000002")
    for name, advice in {
        "0": "--export DIR --index N",
        "abc0": "abc0000000000001, abc0000000000002. Give more digits",
        "abcd": "has no episode abcd",
        "": "names no episode",
        "%' OR 1": "names no episode",
        "a" * 17: "names no episode",
    }.items():
        assert advice in show(bare, name, tmp_path, status=2)["error"]
    assert "Did you mean 'mugs'" in show(bare, 5, tmp_path, "--recipe", "mug", status=2)["error"]
    assert "has no catalog" in cli("show", "abcd", "--home", tmp_path / "none", status=2).err
    assert "is a folder" in cli("show", "abcd", "--home", bare.home, "--out", tmp_path, status=2).err
    assert not (tmp_path / "page.html").exists()


def test_without_raw_files_the_page_gives_the_verdict_and_says_why(bare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = id_of(bare, 4)
    assert "is invalid (frame_count)" in cli("show", key, "--home", bare.home).out
    page = Path(f"episode-{key}.html").read_text()
    assert [text for text in ("has 51 frames", "no longer on disk", "00000.tar", REPO) if text not in page] == []

    change_row(bare, 5, valid=None, downloaded=False, h5=None, a_later_column=1)
    report = show(bare, 5, tmp_path)
    assert report["valid"] is None
    assert report["warnings"] == ["There are no pictures or plots, because its package is not downloaded."]
    assert ">not validated<" in (tmp_path / "page.html").read_text()


def test_videos_that_no_recipe_wants_are_not_called_faults(copy, tmp_path):
    for video in (copy.home / "raw").rglob("*randomized*.mp4"):
        video.unlink()
    assert sum("does not exist" in each for each in show(copy, 2, tmp_path)["warnings"]) == 3
    shutil.copy(copy.recipe(cameras=[WRIST, SHOULDER]), copy.home / "recipes")
    (warning,) = show(copy, 2, tmp_path)["warnings"]
    assert warning.startswith("Not on disk, and in no recipe's `cameras`: randomized_gopro")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda group: group.pop("actions"), "actions cannot be read"),
        (lambda group: group.pop("obs"), "obs/agent/qpos cannot be read"),
        (lambda group: replace(group, "obs/agent/qpos", group["obs/agent/qpos"][:40]), "40 rows for 52 steps"),
        (lambda group: replace(group, "obs/agent/qvel", 1.5), "obs/agent/qvel cannot be read"),
        (lambda group: replace(group, f"obs/sensor_param/{WRIST}/intrinsic_cv", [1]), "intrinsic_cv has 1 rows"),
    ],
)
def test_a_broken_part_is_named(copy, tmp_path, change, said):
    edit(STORED[2], copy.home / "raw", change)
    for video in (copy.home / "raw").rglob("*.mp4"):
        video.unlink()
    warnings = show(copy, 2, tmp_path)["warnings"]
    assert said in warnings[0]
    assert warnings[-1] == "There are no pictures, because none of its videos is on disk."


def test_damaged_tables_and_a_removed_recipe_cost_only_their_part(bare, tmp_path):
    (bare.export() / "episodes.parquet").write_bytes(b"cut")
    (bare.export("radym") / "export.json").write_bytes(b"{")
    report = show(bare, 5, tmp_path)
    assert [each["export"] for each in report["lineage"]["exports"]] == ["webdataset", "lerobot"]
    assert len(report["warnings"]) == 3
    shutil.rmtree(bare.home / "recipes")
    report = show(bare, 5, tmp_path)
    assert report["valid"] and report["lineage"]["size"]
    assert "No recipe" in report["warnings"][0]


def test_two_sources_with_one_id_are_kept_apart(finished, house, tmp_path):
    project = copy_of(finished, tmp_path)
    folder = shutil.copytree(house, tmp_path / "folder")
    STORED[5].video(folder, WRIST).unlink()
    project.run("local", source={"folder": str(folder)}, exports=[], status=1)  # It keeps nothing.
    local, hub = (show(project, 5, tmp_path, "--recipe", name) for name in ("local", "mugs"))
    assert (local["reason"], local["lineage"]["source"]) == ("video_missing", str(folder))
    assert (local["lineage"]["shard"], local["lineage"]["exports"]) == (None, [])
    assert (hub["valid"], hub["lineage"]["source"], len(hub["lineage"]["exports"])) == (True, REPO, 4)
    assert hub["warnings"] == [
        "Another source or revision has an episode with this id. To see it, give --recipe local."
    ]
