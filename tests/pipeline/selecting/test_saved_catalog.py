"""`catalog scout`, `catalog save` and `source.catalog`."""

import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from molmo_assets.catalog.package_table import PackageRows, PackageTable
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.demo.packing import house_package
from tests.support.commands import Project, cli
from tests.support.hubs import REPO, FaultyHub
from tests.support.town import exported, house_of, pack_town, package_of_batches
from tests.support.village import QUICK

KETTLES = {"select": {"where": "object = 'kettle'"}, **QUICK}
TWO_SHARDS = {"max_shards": 2}


@pytest.fixture(scope="module")
def scouted_home(made_once, town_root):
    def scout(folder):
        with FaultyHub(REPO, town_root / "repo") as hub, pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_ENDPOINT", hub.endpoint)
            recipe = Project(folder).recipe(source=TWO_SHARDS, columns=["jerk"])
            assert cli("catalog", "scout", recipe, "--home", folder / "home", "--json").json["packages"] == 4
        assert not list(folder.rglob("*.mp4")) + list(folder.rglob("heads"))

    return made_once("scouted-home", scout) / "home"


@pytest.fixture
def saved(scouted_home, tmp_path):
    counts = cli("catalog", "save", tmp_path / "team.catalog", "--home", scouted_home, "--json").json
    assert (counts["shards"], counts["packages"], counts["episodes"]) == (2, 4, 16)
    return tmp_path / "team.catalog"


def test_with_a_catalog_the_plan_is_exact_and_nothing_is_scouted(town, project, saved, executor):
    keys = KETTLES | {"source": TWO_SHARDS | {"catalog": saved.name}, "columns": ["jerk"]}
    outlook = project.plan(**keys)
    assert (outlook["is_exact"], outlook["warnings"], town.traffic["shard_requests"]) == (True, [], 0)
    quota = project.plan(**keys | {"select": {"where": "object = 'kettle'", "episodes": 1}})
    assert (quota["is_exact"], quota["bytes_to_fetch"]) == (True, outlook["bytes_to_fetch"])
    project.bare(executor, **keys)
    assert outlook["ranges"]["bytes"] == [town.traffic["shard_bytes"]] * 2
    assert outlook["ranges"]["range_requests"][0] == town.traffic["shard_requests"]
    assert exported(project) == [(2, 3)]
    assert "catalog" not in project.document()["source"]
    assert not project.bare(executor, **keys | {"source": TWO_SHARDS})


def test_an_entry_is_trusted_only_for_the_content_that_it_was_made_from(town, town_root, project, saved, executor):
    """Houses 2 and 3 keep their names and their shard, but the kettle moves from one to the other."""
    moved = [shutil.copytree(house_of(town_root, 5 - n), project.folder / f"house_{n}") for n in (2, 3)]
    houses = house_of(town_root, 0), house_of(town_root, 1), *moved
    town.publish(pack_town(project.folder / "repo", list(map(house_package, houses))))
    outlook = project.plan(**(keys := KETTLES | {"source": {"catalog": str(saved)}}))
    assert (outlook["is_exact"], outlook["packages_to_scout"]) == (False, 2)
    assert outlook["warnings"] == [
        "source.catalog lacks 1 of the 2 shards; 1 of those had other content when it was made."
    ]
    project.bare(executor, **keys)
    assert exported(project) == [(3, 3)]
    assert not any("00000.tar" in request.path for request in town.requests)


def test_a_download_overrules_a_wrong_entry(town, project, scouted_home, executor):
    home = shutil.copytree(scouted_home, project.folder / "theirs")
    table = PackageTable(next(home.glob("state/sources/*/scouted/*/*/00000/*.parquet")), SCOUTED)
    rows = [row | {"object": "kettle"} for row in table.table.to_pylist() if row["house"] == "house_0"]
    note = table.notes["part0/house_0.tar.zst"]
    table.add({"part0/house_0.tar.zst": PackageRows(rows, note | {"crcs": dict.fromkeys(note["crcs"], 1)})})
    cli("catalog", "save", project.folder / "wrong", "--home", home)
    project.bare(executor, source=TWO_SHARDS | {"catalog": "wrong"}, **KETTLES)
    assert exported(project) == [(2, 3)]


def test_a_catalog_behind_a_url_is_kept_for_when_it_cannot_be_had(town, project, saved, scouted_home):
    def left_to_scout(url):
        shutil.rmtree(project.home / "state/sources", ignore_errors=True)
        return project.plan(source=TWO_SHARDS | {"catalog": url}, **KETTLES)["packages_to_scout"]

    (project.home / "state").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=saved.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert left_to_scout(url := f"http://127.0.0.1:{server.server_port}/{saved.name}") == 0
        server.shutdown()
    assert left_to_scout(url) == 0
    cli("catalog", "save", "memory://team/molmobot.catalog", "--home", scouted_home)
    assert fsspec.filesystem("memory").cat_file("/team/molmobot.catalog") == saved.read_bytes()
    assert left_to_scout("memory://team/molmobot.catalog") == 0


def _rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "is not a file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "not a whole zip file"),
        (lambda path: _rewritten(path, lambda name, content: content[: 99 + ("json" in name) * 999]), "cannot be read"),
        (lambda path: _rewritten(path, lambda name, _: b'{"format_version": 9}'), "Upgrade molmo-assets"),
    ],
)
def test_a_catalog_that_cannot_be_read_is_named(town, project, saved, spoil, cause):
    spoil(saved)
    said = cli("plan", project.recipe(source={"catalog": saved.name}, **KETTLES), "--home", project.home, status=1).err
    assert (cause in said, str(saved) in said) == (True, True)


def test_saving_needs_findings_and_replaces_only_a_catalog(project, scouted_home, saved):
    assert "has scouted no repo" in cli("catalog", "save", saved, "--home", project.home, status=2).err
    assert "is no saved catalog" in cli("catalog", "save", project.recipe(), "--home", scouted_home, status=2).err
    cli("catalog", "save", saved, "--home", scouted_home)


def test_columns_from_a_catalog_are_completed_for_episodes_that_it_missed(
    town, town_root, project, executor, monkeypatch
):
    """The second batch lies behind videos, which only this home's download has shown."""
    monkeypatch.setattr("molmo_assets.sources.molmobot.prefixes.LEAST_H5_SHARE", 0)  # So that nothing looks unusual.
    package = package_of_batches(house_of(town_root, 0), ["4_of_20", "9_of_20"], lambda *place: place)
    town.publish(pack_town(project.folder / "repo", [package]))
    theirs = project.folder / "theirs"
    cli("catalog", "scout", project.recipe(columns=["jerk"]), "--home", theirs)
    assert cli("catalog", "save", project.folder / "team", "--home", theirs, "--json").json["episodes"] == 4
    project.bare(executor, select={"where": "traj = 0"}, exports=[], **QUICK)
    select = {"where": "traj = 0 AND jerk IS NOT NULL"}
    project.bare(executor, source={"catalog": "team"}, columns=["jerk"], select=select, **QUICK)
    assert exported(project) == [(0, 0), (0, 0)]
