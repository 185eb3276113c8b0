import csv
import io
import shutil

import numpy as np
import pytest

from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.commands import Project, cli
from tests.support.editing import edit, get_row, set_row
from tests.support.truth import STORED


@pytest.fixture(scope="module")
def done(tmp_path_factory, sample_houses, executor):
    """Two recipes on a folder in which a training house recurs in val, and one episode stands still and then jumps."""
    project = Project(tmp_path_factory.mktemp("it's [odd] é"))
    project.houses = shutil.copytree(sample_houses, project.folder / "houses")
    shutil.copytree(STORED[5].h5(project.houses).parent, project.houses / FRANKA / "part0/val/house_70")

    def stand_and_jump(group):
        first = get_row(group, "obs/agent/qpos", 0)
        for step in range(1, 55):
            set_row(
                group, "obs/agent/qpos", step, first | {"arm": [value + 2.5 * (step > 30) for value in first["arm"]]}
            )

    edit(STORED[3], project.houses, stand_and_jump)
    project.source = {"folder": str(project.houses), "splits": ["train", "val"]}
    project.bare(
        executor, "strict", source=project.source, validate={"min_steps": 56, "video": "structure"}, exports=[]
    )
    project.report = project.run(source=project.source, validate={"video": "structure"}, exports=[])
    return project


def test_a_query_prints_a_table_json_or_csv(done):
    sql = "SELECT object, count(*) AS n, 1.5 AS d, NULL AS nothing FROM episodes WHERE split = 'val' GROUP BY ALL ORDER BY n"
    assert done.query(sql) == [
        {"object": name, "n": n, "d": 1.5, "nothing": None} for name, n in (("apple", 1), ("mug", 2))
    ]
    assert cli("query", sql, "--home", done.home).out.split() == [
        "object",
        "n",
        "d",
        "nothing",
        "apple",
        "1",
        "1.5",
        "NULL",
        "mug",
        "2",
        "1.5",
        "NULL",
    ]
    rows = list(csv.reader(io.StringIO(cli("query", sql, "--home", done.home, "--csv").out)))
    assert rows == [["object", "n", "d", "nothing"], ["apple", "1", "1.5", ""], ["mug", "2", "1.5", ""]]
    assert done.query("SELECT count(*) AS n FROM packages WHERE state = 'validated'") == [{"n": 5}]
    assert done.query("FROM episodes WHERE false") == []


def test_a_recipe_picks_its_own_verdicts(done):
    sql = "SELECT count(*) AS n FROM episodes WHERE reason = 'too_short'"
    assert [done.query(sql, "--recipe", name)[0]["n"] for name in ("mugs", "strict")] == [0, 6]
    assert "Did you mean 'strict'" in cli("query", sql, "--home", done.home, "--recipe", "strikt", status=2).err


def test_quality_columns_measure_the_rows(done):
    rows = {truth.serial_of(row): row for row in done.query("FROM episodes WHERE house <> 'house_70'")}
    assert (rows[3]["idle_share"], rows[3]["max_joint_jump"]) == pytest.approx((53 / 54, 2.5))
    arm = np.array([row["arm"] for row in STORED[1].rows(done.houses, "obs/agent/qpos")])
    hand = STORED[1].array(done.houses, "obs/extra/tcp_pose")[:, :3]
    assert rows[1]["max_joint_jump"] == pytest.approx(np.abs(arm[1:] - arm[:-1]).max())
    assert rows[1]["path_length"] == pytest.approx(sum(map(np.linalg.norm, hand[1:] - hand[:-1])), rel=1e-5)
    assert rows[7]["content_hash"] is None


def test_the_content_hash_finds_leaks_and_the_run_warns_of_them(done):
    sql = "SELECT list(house ORDER BY house) AS houses FROM episodes WHERE valid GROUP BY content_hash HAVING count(*) > 1"
    assert done.query(sql) == [{"houses": ["house_7", "house_70"]}]
    (leak,) = [each for each in done.report["warnings"] if "repeats" in each]
    assert "val/house_70/trajectories_batch_1_of_1.h5 traj_1 repeats" in leak


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT objekt FROM episodes", "Table episodes has: episode_id, config, split"),
        ("FROM episode", "Table packages has: config"),
        ("SELEC 1", "syntax error"),
        ("DROP VIEW episodes", "must be one SELECT"),
        ("FROM read_text('{here}/mugs.yaml')", "no other file or URL"),
    ],
)
def test_a_wrong_query_says_what_there_is(done, tmp_path, sql, message):
    (tmp_path / "mugs.yaml").write_text("mine")
    assert message in cli("query", sql.format(here=tmp_path), "--home", done.home, status=2).err


def test_a_query_without_a_catalog_says_how_to_get_one(tmp_path):
    assert "Run a recipe first" in cli("query", "FROM episodes", "--home", tmp_path, status=2).err
