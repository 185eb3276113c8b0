"""The real web server, the real daemon and a real browser. They share one server, which is slow to start."""

import re
import shutil

import dagster as dg
import pytest
import requests

from molmo_assets.demo.packing import house_package
from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.browser import chromium, open_tab
from tests.support.commands import cli
from tests.support.server import serving
from tests.support.stress import scaled
from tests.support.town import exported, house_of, pack_town
from tests.support.workers import eventually

SHARD = f"{FRANKA}/train/00000"
ASSETS = "{assetNodes {assetKey {path} assetMaterializations(limit: 1) {runId} partitionStats {numMaterialized}}}"
PATIENCE_S = 240


def test_the_demo_ends_in_a_ui_whose_daemon_and_buttons_work(town, town_root, project, tmp_path):
    project.stores_runs = True
    project.run(source={"max_shards": 2, "poll_seconds": 5}, validate={"video": "structure"})
    (project.home / "recipes/broken.yaml").write_text("name: [")
    with serving(project.home, "demo") as server:
        every_asset_is_materialized(server, project)
        with dg.DagsterInstance.from_config(str(project.home / "dagster")) as instance:
            if scaled(False, True):  # test_automation.py has the short form, without a daemon.
                only_a_changed_shard_is_fetched(server, instance, town, town_root, project)
            a_partition_is_launched_in_a_browser(server, instance, project)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{server.url}/server_info", timeout=5)
    report = cli("demo", "--home", project.home, "--no-ui", "--json").json
    assert (report["work"].keys() - {"catalog"}, report["synthetic"], "synthetic" in server.said) == (set(), True, True)


def every_asset_is_materialized(server, project):
    nodes = server.ask(ASSETS)
    demo = [node for node in nodes if node["assetKey"]["path"][0] == "demo"]
    assert (len(demo), len(nodes), all(node["assetMaterializations"] for node in nodes)) == (14, 22, True)
    assert {node["partitionStats"]["numMaterialized"] for node in demo if node["partitionStats"]} == {6}
    assert truth.serials_in_cosmos(project.export(recipe="demo")) == truth.FRANKA_TRAIN | truth.RBY1_TRAIN | {13, 14}


def only_a_changed_shard_is_fetched(server, instance, town, town_root, project):
    def sensor_has_seen(commit):
        event = instance.get_latest_materialization_event(dg.AssetKey(["mugs", "hub_snapshot"]))
        return event.asset_materialization.metadata["commit"].value == commit

    def runs(job):
        return instance.get_runs(dg.RunsFilter(job_name=job))

    town.shard_bytes_since_last_asked()
    town.requests.clear()
    edited = shutil.copytree(town_root / "repo", project.folder / "edited")
    (edited / "README.md").write_text("New words.")
    commit = town.publish(edited)
    server.turn_on("mugs_hub_sensor")
    eventually(lambda: sensor_has_seen(commit), PATIENCE_S)
    assert town.shard_bytes_since_last_asked() == 0

    houses = [0, 1, 2, 7]
    town.publish(pack_town(project.folder / "second", [house_package(house_of(town_root, n)) for n in houses]))
    eventually(lambda: sorted({house for house, _ in exported(project)}) == houses, PATIENCE_S)
    eventually(lambda: all(run.is_success for run in runs("mugs_publish")), PATIENCE_S)
    assert [run.tags["dagster/partition"] for run in runs("mugs_shard")] == [f"{FRANKA}/train/00001"]
    assert {re.search(r"\d{5}\.tar", each.path)[0] for each in town.requests if each.is_for_shard_bytes} == {
        "00001.tar"
    }
    assert project.document()["complete"]


def a_partition_is_launched_in_a_browser(server, instance, project):
    def launched():
        runs = instance.get_runs(dg.RunsFilter(job_name="__ASSET_JOB", statuses=[dg.DagsterRunStatus.SUCCESS]))
        return runs and runs[0]

    for verdicts in project.home.glob(f"state/sources/molmo*/verdicts/{SHARD}/*.receipt.json"):
        verdicts.unlink()
    address = f"{server.url}/assets/demo/validation_mask?view=partitions&partition={SHARD}"
    with chromium() as browser, open_tab(browser, address) as tab:
        page = tab.page
        page.set_default_timeout(PATIENCE_S * 1000)
        page.get_by_role("button", name="Materialize").first.click()
        page.get_by_role("button", name="Launch 1 run").click()
        run = eventually(lambda: page.wait_for_timeout(500) or launched(), PATIENCE_S)  # A sleep would stall the page.
        assert run.tags["dagster/partition"] == SHARD
        page.goto(address)
        page.get_by_role("link", name=run.run_id[:8]).wait_for()
        for name, value in {"valid": "4", "invalid": "1", "reused": "false"}.items():
            assert page.get_by_role("row", name=f"{name} {value}", exact=True).inner_text().split() == [name, value]
        page.get_by_role("row", name="contact_sheet").get_by_text("[Show Markdown]").click()
        sheet = page.get_by_role("dialog")
        sheet.get_by_text("Pick up the tomato").first.wait_for()
        assert sheet.locator("img").evaluate_all("all => all.map(each => each.naturalWidth > 300)") == [True] * 4
