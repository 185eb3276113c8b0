"""Homes whose path means something else in a URL or a glob pattern."""

import shutil
from pathlib import Path

import dagster as dg
import pytest

from molmo_assets.defs import instance as instances
from molmo_assets.defs.instance import open_instance
from molmo_assets.io.home import Home
from tests.support.commands import Project, cli
from tests.support.server import serving
from tests.support.stress import scaled
from tests.support.workers import eventually

ODD = "why? my%20data #1 [x] *"
KEY = dg.AssetKey("thing")


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A home with history, written by Dagster under its real path."""
    home = Home(tmp_path_factory.mktemp("earlier"))
    with open_instance(home):
        pass
    with dg.DagsterInstance.from_config(str(home.dagster)) as instance:
        instance.report_runless_asset_event(dg.AssetMaterialization(KEY))
    return home.root


@pytest.mark.parametrize("name", ["why?", "my%20data", "a #1", "[x]", "*"])
def test_a_copied_home_keeps_its_history_and_its_own_settings(earlier, tmp_path, name):
    (tmp_path / "x/home/dagster").mkdir(parents=True)
    (tmp_path / "x/home/dagster/dagster.yaml").write_text("a neighbour's: settings")
    with open_instance(Home(shutil.copytree(earlier, tmp_path / name / "home"))) as instance:
        assert (instance.all_asset_keys(), instance.telemetry_enabled) == ([KEY], False)
    assert {path.name for path in tmp_path.iterdir()} == {"x", name}


def test_without_proc_a_link_serves_and_is_removed(earlier, tmp_path, monkeypatch):
    monkeypatch.setattr(instances, "_THIS_PROCESS", tmp_path / "absent")
    home = Home(shutil.copytree(earlier, tmp_path / ODD))
    with open_instance(home) as instance:
        link = Path(instance.root_directory)
        assert (instance.all_asset_keys(), link.resolve()) == ([KEY], home.dagster)
    assert not link.parent.exists() and (home.dagster / "dagster.yaml").exists()


def test_commands_the_server_and_the_daemon_work_there(house, tmp_path):
    project = Project(tmp_path)
    project.home, project.stores_runs = tmp_path / "above" / ODD / "home", True
    project.run(source={"folder": str(house)})
    assert "mugs" in cli("status", "--home", project.home).out
    assert project.query("SELECT count(*) AS n FROM episodes") == [{"n": 2}]
    if scaled(False, True):
        assert_the_server_and_the_daemon_work(project)
    assert [path.name for path in (tmp_path / "above").iterdir()] == [ODD]
    assert list(project.home.parent.iterdir()) == [project.home]


def assert_the_server_and_the_daemon_work(project):
    with serving(project.home) as server, open_instance(Home(project.home)) as instance:
        runs = server.ask("{runsOrError {... on Runs {results {status}}}}")["results"]
        assert runs and runs == [{"status": "SUCCESS"}] * instance.get_runs_count()
        eventually(instance.get_daemon_heartbeats, 240)
