"""Transforms and columns from a file beside the recipe."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from molmo_assets import MolmoAssetsError
from tests.support import truth
from tests.support.commands import cli
from tests.support.town import FILLER_BYTES, exported, houses_on_disk
from tests.support.truth import STORED, WRIST

CODE = """
from dataclasses import replace
import numpy as np

START = 7

def middle(episode, length):
    return episode.select(range(START, START + length))

def doubled(episode):
    action = episode.actions["joint_pos"]
    return replace(episode, actions=episode.actions | {"joint_pos": replace(action, values=2 * action.values)})

def kettles(episode):
    return episode if episode.scene.object == "kettle" else None

def every_second(episode):
    return episode.select(range(0, len(episode), 2))

def shorter_actions(episode):
    action = episode.actions["joint_pos"]
    return replace(episode, actions={"joint_pos": replace(action, values=action.values[1:])})

def broken(episode):
    return 1 / 0

def forgetful(episode):
    return len(episode)

def letters(episode) -> int:
    return len(episode.scene.object)

def reach(episode):
    return np.abs(episode.actions["joint_pos"].values[:, 1]).max()

def half(episode) -> int:
    return 0.5
"""
MIDDLE = {"use": "mine:middle", "length": 20}


@pytest.fixture
def code(project):
    (path := project.folder / "mine.py").write_text(CODE)
    return lambda old, new: path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def own(code, house):
    return {"source": {"folder": str(house)}}


def test_frames_actions_and_cameras_stay_together_in_every_format(project, own, house, executor):
    formats = [
        {"format": "cosmos", "depth": True},
        {"format": "lerobot"},
        {"format": "radym"},
        {"format": "webdataset", "buffer": "20", "lowdim": True},
    ]
    formats = [each | {"cameras": [WRIST]} for each in formats]
    project.bare(executor, **own, transforms=[MIDDLE, "mine:doubled"], exports=formats)
    assert cli("verify", project.home / "exports", "--json").json["ok"]
    marks, actions = [(5, truth.WRIST_PLACE, t) for t in range(7, 27)], 2 * STORED[5].actions(house)[7:27].astype("f4")

    (sample,) = truth.read_cosmos(project.export(), ("video", "camera", "action", "depth"))
    frames, lines = truth.decode(sample["video"]), np.loadtxt(io.BytesIO(sample["camera"]))
    assert [truth.read_mark(frame) for frame in frames] == marks
    assert [truth.read_mark(frame, 0.3) for frame in next(iter(np.load(io.BytesIO(sample["depth"])).values()))] == marks
    assert (
        np.median(truth.landmark_errors(frames, (truth.pose_matrix(*line[4:]) for line in lines), lines[:, :4])) < 0.8
    )
    np.testing.assert_array_equal(np.load(io.BytesIO(sample["action"])), actions)

    for name, pattern in (("lerobot", "videos/*/*/*.mp4"), ("radym", "views/0/rgb/*.mp4")):
        (video,) = project.export(name).glob(pattern)
        assert [truth.read_mark(frame) for frame in truth.decode(video)] == marks
    rows = pq.read_table(next(project.export("lerobot").glob("data/*/*.parquet")))
    np.testing.assert_array_equal(rows["action"].to_pylist(), actions)
    np.testing.assert_array_equal(np.load(next(project.export("radym").glob("action/*")))["action"], actions)

    with tarfile.open(next(project.export("webdataset").glob("*.tar"))) as tar:
        first = {each.name.split(".")[1]: tar.extractfile(each).read() for each in tar if ".(0,0)." in each.name}
    assert truth.read_mark(np.asarray(Image.open(io.BytesIO(first["rgb"])))) == marks[0]
    np.testing.assert_array_equal(np.load(io.BytesIO(first["lowdim"]))["action"], actions[:16])
    assert project.document()["transforms"][0]["with"] == {"length": 20}


def test_an_edit_redoes_what_depends_on_it_and_no_more(project, own, code, executor):
    keys = own | {"transforms": [MIDDLE], "columns": {"letters": "mine:letters", "reach": "mine:reach"}}
    project.bare(executor, **keys)
    code("1 / 0", "2 / 0  # Another function.")
    code("def middle(episode, length):", "def middle(episode, length):\n    # A comment.")
    assert project.bare(executor, **keys) == {}

    code("START = 7", "START = 9")
    assert cli("status", "--home", project.home, "--json").json["recipes"][0]["state"] == "incomplete"
    assert project.bare(executor, **keys) == {"cosmos_shards": 1, "cosmos": 1}
    assert truth.read_mark(truth.decode(truth.read_cosmos(project.export())[0]["video"])[0])[2] == 9

    code("len(episode.scene.object)", "len(episode.scene.object) + 1")
    assert project.bare(executor, **keys) == {"columns": 1, "catalog": 1}
    (row,) = project.query("SELECT letters, reach FROM episodes WHERE valid")
    assert row == {"letters": 4, "reach": np.abs(STORED[5].actions(Path(own["source"]["folder"]))[:, 1]).max()}


@pytest.mark.parametrize("quota", [{}, {"episodes": 2}], ids=["filter", "quota"])
def test_a_column_chooses_before_any_video_is_fetched(town, project, code, executor, quota):
    keys = {"columns": {"letters": "mine:letters"}, "select": {"where": "letters = 6"} | quota, "cameras": [WRIST]}
    project.bare(executor, **keys)
    assert (exported(project), houses_on_disk(project)) == ([(2, 3), (7, 3)], [2, 7])
    assert town.shard_bytes_since_last_asked() < 6 * FILLER_BYTES
    assert project.query("SELECT DISTINCT object, letters FROM episodes ORDER BY 1") == [
        {"object": "kettle", "letters": 6},
        {"object": "mug", "letters": 3},
    ]
    keys["columns"]["reach"] = "mine:reach"
    assert "cosmos_shards" not in project.bare(executor, **keys)
    assert project.query("SELECT count(reach) = count(*) AS whole FROM episodes") == [{"whole": True}]


def test_a_later_column_fetches_no_video_again(town, project, code):
    keys = {"source": {"max_shards": 1}, "keep_raw": False, "cameras": [WRIST]}
    project.run(**keys)
    report = project.run(**keys, columns={"letters": "mine:letters"})
    assert (report["state"], report["work"]) == ("up to date", {"columns": 1, "catalog": 1})
    assert (0 < report["bytes_fetched"] < FILLER_BYTES, houses_on_disk(project)) == (True, [])
    assert project.query("SELECT sum(letters) AS n FROM episodes") == [{"n": 8 * 3}]


def test_a_transform_may_leave_whole_shards_out_but_not_all(town, project, code, executor):
    keys = {"cameras": [WRIST], "transforms": "mine:kettles"}
    with pytest.raises(MolmoAssetsError, match="transforms leave every episode out"):
        project.bare(executor, source={"max_shards": 1}, **keys)
    project.bare(executor, source={"max_shards": 2}, **keys)
    assert exported(project) == [(2, 3)]
    assert [each["reason"] for each in project.document()["skipped"]] == ["transform"] * 15


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"transforms": "mine:broken"}, ["house_", "mine.py", "return 1 / 0", "ZeroDivisionError"]),
        ({"columns": {"odd": "mine:broken"}}, ["house_", "mine.py", "return 1 / 0", "ZeroDivisionError"]),
        ({"transforms": "mine:forgetful"}, ["gave 56", "Return an Episode"]),
        ({"columns": {"odd": "mine:half"}}, ["gave 0.5", "holds int64"]),
        ({"transforms": "mine:shorter_actions"}, ["has the shape (55, 8)"]),
        (
            {"transforms": "mine:every_second", "exports": [{"format": "cosmos", "action": "joint_pos_rel"}]},
            ["absolute"],
        ),
    ],
)
def test_a_fault_of_theirs_is_explained(project, own, executor, keys, words):
    with pytest.raises(MolmoAssetsError) as error:
        project.bare(executor, **own | keys)
    assert [word for word in words if word not in str(error.value)] == []
    assert "molmo_assets/" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"transforms": "absent:trim"}, "transforms[0]: absent:trim: there is no module absent"),
        ({"transforms": "mine:midle"}, "Did you mean 'middle'"),
        ({"transforms": "mine:middle"}, "missing a required argument: 'length'"),
        ({"transforms": "mine.middle"}, "write module:function"),
        ({"columns": {"steps": "mine:letters"}}, "the catalog has a column of that name"),
        ({"columns": {"letters": "mine:letters"}, "select": {"where": "leters > 3"}}, "depth_fault, letters."),
    ],
)
def test_a_mistake_in_the_recipe_is_refused_before_any_work(project, own, keys, words):
    assert words in project.run(**own | keys, status=2)["error"]
    assert not project.home.exists()


def test_two_recipes_with_one_name_for_two_columns(project, own, executor):
    project.bare(executor, "a", **own, columns={"size": "mine:letters"}, exports=[])
    report = project.run("b", **own, columns={"size": "mine:forgetful"}, exports=[])
    assert any("column size is that of a" in warning for warning in report["warnings"])
    sql = "SELECT size FROM episodes WHERE valid"
    assert (project.query(sql), project.query(sql, "--recipe", "b")) == ([{"size": 3}], [{"size": 56}])
