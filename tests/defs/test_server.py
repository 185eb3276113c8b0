"""The real web server, the real daemon and a real browser. They share one server, which is slow to start."""

import re
import shutil
from collections import Counter

import dagster as dg
import pytest
import requests

from molmo_assets.demo.packing import house_package
from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.browser import chromium, open_tab
from tests.support.commands import cli
from tests.support.server import serving
from tests.support.town import exported, house_of, pack_town
from tests.support.village import QUICK
from tests.support.workers import eventually

SHARD = f"{FRANKA}/train/00000"
ASSETS = "{assetNodes {assetKey {path} assetMaterializations(limit: 1) {runId} partitionStats {numMaterialized}}}"
PATIENCE_S = 240
NEW = "locations/molmo_assets.cli.location/asset-groups/new"


def test_the_demo_ends_in_a_ui_whose_daemon_and_buttons_work(town, town_root, project):
    project.stores_runs = True
    project.run(source={"max_shards": 2, "poll_seconds": 5}, validate={"video": "structure"})
    (project.home / "recipes/broken.yaml").write_text("name: broken\nsource: [")
    project.recipe("new", source={"max_shards": 1}, select={"episodes": 2}, **QUICK).rename(
        project.home / "recipes/new.yaml"
    )
    with (
        serving(project.home, "demo") as server,
        dg.DagsterInstance.from_config(str(project.home / "dagster")) as instance,
        chromium() as browser,
        open_tab(browser, "about:blank") as tab,
    ):
        tab.page.set_default_timeout(PATIENCE_S * 1000)
        only_what_has_run_is_green(server, project)
        only_a_changed_shard_is_fetched(server, instance, town, town_root, project)
        a_broken_recipe_shows_with_its_line(server, tab.page)
        a_partition_is_launched(server, instance, project, tab.page)
        an_assets_page_leads_to_the_data_browser(server, tab.page)
        materialize_all_is_enough_for_a_new_recipe(server, instance, project, tab.page)
        an_edit_shows_as_stale_without_a_reload(server, project, tab.page)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{server.url}/server_info", timeout=5)
    report = cli("demo", "--home", project.home, "--no-ui", "--json").json
    assert (report["work"].keys() - {"catalog"}, report["synthetic"], "synthetic" in server.said) == (set(), True, True)


def only_what_has_run_is_green(server, project):
    nodes = server.ask(ASSETS)
    demo = [node for node in nodes if node["assetKey"]["path"][0] == "demo"]
    green = Counter(node["assetKey"]["path"][0] for node in nodes if node["assetMaterializations"])
    assert (len(demo), green) == (14, {"demo": 14, "mugs": 8})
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


def wait_in(page, condition):
    return eventually(lambda: page.wait_for_timeout(500) or condition(), PATIENCE_S)  # A sleep would stall the page.


def launched(instance, partition):
    wanted = dg.RunsFilter(job_name="__ASSET_JOB", tags={"dagster/partition": partition})
    return next((run for run in instance.get_runs(wanted) if run.is_finished), None)


def a_broken_recipe_shows_with_its_line(server, page):
    page.goto(f"{server.url}/assets/broken_recipes/broken")
    page.get_by_text(re.compile(r"broken\.yaml.*line 2")).first.wait_for()


def an_assets_page_leads_to_the_data_browser(server, page):
    browser = re.search(r"The data browser is at (\S+)", server.said)[1]
    for address, link, heading in (
        (f"validation_mask?view=partitions&partition={SHARD}", "00000&is.valid=false", "1 episode of 5"),
        ("lerobot", "export=demo%2Flerobot", "demo / lerobot / train"),
    ):
        page.goto(f"{server.url}/assets/demo/{address}")
        with page.expect_popup() as popup:
            page.locator(f"a[href^='{browser}/'][href$='{link}']").first.click()
        popup.value.get_by_role("heading", name=heading).wait_for()
        popup.value.close()


def materialize_all_is_enough_for_a_new_recipe(server, instance, project, page):
    page.goto(f"{server.url}/{NEW}")
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("dialog").get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name="Launch 1 run").click()
    assert wait_in(page, lambda: launched(instance, "all")).is_success
    assert (len(exported(project, recipe="new")), project.status("new")["state"]) == (2, "up to date")


def an_edit_shows_as_stale_without_a_reload(server, project, page):
    def stale():
        nodes = server.ask('{assetNodes(assetKeys: [{path: ["new", "cosmos"]}]) {staleStatus}}')
        return nodes == [{"staleStatus": "STALE"}]

    assert not stale()
    with (project.home / "recipes/new.yaml").open("r+") as file:
        edited = file.read().replace("format: cosmos", "{format: cosmos, frame_stride: 2}")
        file.seek(0)
        file.write(edited)
    wait_in(page, stale)
    page.goto(f"{server.url}/assets/new/cosmos")
    page.get_by_text("Unsynced").first.wait_for()


def a_partition_is_launched(server, instance, project, page):
    for verdicts in project.home.glob(f"state/sources/molmo*/verdicts/{SHARD}/*.receipt.json"):
        verdicts.unlink()
    page.goto(address := f"{server.url}/assets/demo/validation_mask?view=partitions&partition={SHARD}")
    page.get_by_role("button", name="Materialize").first.click()
    page.get_by_role("button", name="Launch 1 run").click()
    run = wait_in(page, lambda: launched(instance, SHARD))
    assert run.is_success
    page.goto(address)
    page.get_by_role("link", name=run.run_id[:8]).wait_for()
    for name, value in {"valid": "4", "invalid": "1", "reused": "false"}.items():
        assert page.get_by_role("row", name=f"{name} {value}", exact=True).inner_text().split() == [name, value]
    page.get_by_role("row", name="contact_sheet").get_by_text("[Show Markdown]").click()
    sheet = page.get_by_role("dialog")
    sheet.get_by_text("Pick up the tomato").first.wait_for()
    assert sheet.locator("img").evaluate_all("all => all.map(each => each.naturalWidth > 300)") == [True] * 4
