"""Over HTTP: who is answered, pictures, fetching one package, and recipes that then run."""

import io
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from molmo_assets.browser import episodes
from molmo_assets.browser.address import link_to, listen, listen_beside_ui
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from tests.support import recorded
from tests.support.browsing import browsing
from tests.support.commands import cli
from tests.support.hubs import FaultyHub
from tests.support.pages import id_of
from tests.support.truth import STORED, decode, read_mark, serial_of


def mark_in_picture(site, episode_id, **more):
    content = site.get("/picture", {"episode": episode_id, **more}).content
    return read_mark(np.array(Image.open(io.BytesIO(content))))


def package_size(project, serial):
    batch = STORED[serial].batch
    place = batch.part, f"house_{batch.house}.tar.zst"
    return next(row["size"] for row in project.catalog("packages") if (row["part"], row["path"]) == place)


def exported_by(project, executor, text):
    keys = yaml.safe_load(text)
    project.bare(executor, **keys)
    rows = pq.read_table(project.export("lerobot", keys["name"]) / "episodes.parquet").to_pylist()
    return sorted(map(serial_of, rows))


def test_only_its_own_page_is_answered(made_up):
    port = made_up.url.rpartition(":")[2]
    for headers in (
        {"Host": f"rebound.example:{port}"},
        {"Host": "127.0.0.1.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        made_up.get("/api/episodes", status=403, headers=headers)
    made_up.get("/api/list", {"name": "x", "matching": ""}, method="POST", status=403, headers={})
    made_up.get("/api/list", {"name": "x", "matching": ""}, status=405)
    made_up.get("/api/episodes", headers={"Host": "localhost:8000", "Origin": "http://localhost:8000"})
    linked = made_up.get("/", headers={"Sec-Fetch-Site": "same-site"})
    assert "default-src 'self'" in linked.headers["Content-Security-Policy"]


def test_no_path_leads_outside(site, own):
    shutil.copytree(own.export("lerobot"), own.folder / "outside")
    for path in ("/static/..%2Fapp.py", "/static/%2e%2e/app.py", "/catalog/episodes.parquet"):
        site.get(path, status=404)
    for name in ("../../outside", str(own.folder / "outside"), "mugs/lerobot/../../../../outside"):
        assert "has no export" in site.refusal("export", {"export": name})
    assert "has no group" in site.refusal("sample", {"export": "mugs/lerobot", "group": "../../../../../outside"})
    for name in ("../out", "/tmp/out", ".hidden", ""):
        assert "cannot name a list" in site.refusal("list", {"name": name, "matching": ""}, method="POST")
    info = own.export("lerobot") / "meta/info.json"
    info.write_text(info.read_text().replace("videos/{video_key}", f"{own.folder}/outside/videos/{{video_key}}"))
    page = site.get("/sample", {"export": "mugs/lerobot", "index": 0}).text
    assert ("outside its folder" in page, "<canvas" in page) == (True, False)


def test_it_listens_on_loopback_and_a_home_keeps_its_port(tmp_path):
    home = Home(tmp_path)
    with listen_beside_ui(home, 3001) as first:
        host, port = first.getsockname()
        with home.lock("ui"), listen_beside_ui(home, 3000) as second:
            assert 3001 != port != second.getsockname()[1]
        assert "Choose another with --port" in cli("browse", "--home", tmp_path, "--port", port, status=2).err
    with listen(home, None) as again:
        assert (again.family, again.getsockname()) == (socket.AF_INET, ("127.0.0.1", port))
    assert link_to(home, shard="a/b") == f"http://{host}:{port}/?shard=a%2Fb"


def test_typographic_quotes_are_no_part_of_a_word(made_up):
    assert made_up.ask("episodes", {"q": "“mug”"})["matching"] == 40


def test_ending_while_the_catalog_is_read_prints_nothing(own):
    program = (
        "import sys; from molmo_assets.browser.app import Home, make_app; make_app(Home.locate(sys.argv[1]), None)"
    )
    ended = subprocess.run([sys.executable, "-c", program, own.home], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_card_shows_and_plays_its_own_episode(site, own):
    cards = site.ask("episodes")["cards"]
    assert [card["hasFiles"] for card in cards] == [True] * 3 + [False] * 4
    for serial in (1, 2, 3):
        # A stale bookmark's row is another episode's.
        assert mark_in_picture(site, id_of(own, serial), row=0) == (serial, 0, 0)
    film = site.get("/film", {"episode": id_of(own, 3)}).content
    assert [read_mark(frame) for frame in decode(film)] == [(3, 0, step) for step in range(55)]
    site.get("/picture", {"episode": id_of(own, 5)}, status=204)
    assert "has no episode" in site.refusal("episode", {"episode": "' OR true --"})


def test_a_scouted_episode_fetches_its_one_package_and_changes_no_recipe(site, own, hub, monkeypatch):
    def held():
        files = (path for name in ("raw", "state", "catalog") for path in (own.home / name).rglob("*"))
        return {path: path.stat().st_mtime_ns for path in files if path.is_file() and path.suffix != ".lock"}

    before, six, five = held(), {"episode": id_of(own, 6)}, {"episode": id_of(own, 5)}
    shown = site.ask("episode", six)
    assert (shown["row"]["seconds"], shown["bytesToFetch"]) == (50 * 0.066, package_size(own, 6))
    assert hub.requests == []
    site.ask("fetch", six, method="POST")
    assert hub.traffic["shard_bytes"] == package_size(own, 6)
    assert (mark_in_picture(site, six["episode"])[0], site.ask("episode", six)["bytesToFetch"]) == (6, None)
    # The same house in another part is another package.
    assert site.ask("episode", five)["bytesToFetch"] == package_size(own, 5)
    monkeypatch.setattr(episodes, "PREVIEWS_KEPT", 1)
    site.ask("fetch", five, method="POST")
    with_files = {card["episode_id"] for card in site.ask("episodes")["cards"] if card["hasFiles"]}
    assert (with_files, held()) == ({id_of(own, serial) for serial in (1, 2, 3, 4, 5)}, before)


def test_an_evicted_episode_can_be_fetched_and_a_failed_fetch_leaves_nothing(site, own, hub):
    shutil.rmtree(own.home / "raw")
    one = {"episode": id_of(own, 1)}
    hub.commits.clear()
    assert site.ask("episode", one)["bytesToFetch"] == package_size(own, 1)
    answer = site.get("/api/fetch", one, method="POST", status=500).json()["error"]
    assert ("00000.tar" in answer, site.ask("episode", one)["bytesToFetch"]) == (True, package_size(own, 1))


def test_a_copied_recipe_costs_what_plan_says_and_exports_what_was_shown(site, own, hub, executor):
    parameters = {
        "is.object": "tomato",
        "is.valid": ["true", ""],
        "in.seconds": "..5",
        "q": "bowl",
        "is.config": FRANKA,
    }
    shown = [card["episode_id"] for card in site.ask("episodes", parameters)["cards"]]
    draft, cost = site.ask("recipe", parameters), site.ask("plan", parameters)
    assert (shown, hub.requests) == ([id_of(own, 2), id_of(own, 6)], [])
    assert ("mirror" in draft["text"], "cannot choose by verdict" in draft["notes"][-1]) == (False, True)
    (path := own.folder / "copied.yaml").write_text(draft["text"])
    planned = cli("plan", path, "--home", own.home, "--json").json
    for disk in (*cost["disks"], *planned["disks"]):
        del disk["free"]  # Other programs write to it meanwhile.
    assert cost | {"shards": 0} == planned | {"shards": 0}
    assert (cost["episodes_known"], cost["bytes_to_fetch"]) == (2, package_size(own, 6))
    assert exported_by(own, executor, draft["text"]) == [2, 6]
    assert "one episode at a time" in site.refusal("plan", {"q": "steps > (SELECT avg(steps) FROM episodes)"})
    second = yaml.safe_load(site.ask("recipe", {"episodes": 3})["text"])
    assert (second["name"], second["select"]) == ("chosen_2", {"episodes": 3})


def test_ticks_become_a_list_that_a_recipe_selects(site, own, hub, executor):
    def save(name, status=200, **parameters):
        body = f"+{id_of(own, 3)}\n-{id_of(own, 2)}"
        return site.ask("list", {"name": name, **parameters}, method="POST", data=body, status=status)

    assert Path(save("few")["path"]).read_text() == f"{id_of(own, 3)}\n"
    assert save("more", matching="", q="tomato")["episodes"] == 2
    assert "Choose another name" in save("more.txt", status=400)["error"]
    assert "would be empty" in site.refusal("list", {"name": "none"}, method="POST")
    assert site.ask("plan", {"list": "more"})["bytes_to_fetch"] == package_size(own, 6)
    assert exported_by(own, executor, site.ask("recipe", {"list": "more"})["text"]) == [3, 6]


@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_recipe_or_shard_is_seen_with_its_own_verdicts(site, own, hub, executor, has_catalog):
    strict = {"video": "structure", "min_steps": 100}
    own.bare(executor, "strict", {"max_shards": 1}, validate=strict, cameras=["wrist_camera_zed_mini"], exports=[])
    if not has_catalog:
        shutil.rmtree(own.home / "catalog")

    def serials(**parameters):
        return sorted(
            serial_of(site.ask("episode", parameters | {"episode": card["episode_id"]})["row"])
            for card in site.ask("episodes", parameters)["cards"]
        )

    assert serials(recipe="strict", **{"is.valid": "true"}) == [1]
    assert serials(recipe="mugs", **{"is.valid": "true"}) == [1, 2, 3]
    assert serials(recipe="mugs", shard=f"{FRANKA}/train/00001") == [6, 7]


@pytest.mark.parametrize("origin", ["folder", "repo"])
def test_an_episode_in_a_shared_lerobot_video_shows_its_own_frames(made_once, project, executor, monkeypatch, origin):
    folder = made_once("recorded", recorded.unpack) / "3.0-h264"
    source = {"format": "lerobot", "configs": None, origin: str(folder) if origin == "folder" else "me/cubes"}
    with FaultyHub("me/cubes", folder) as hub, browsing(project.home) as site:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        project.bare(executor, source=source, select={"where": "traj = 2"}, exports=["lerobot"])
        (fourth,) = ({"episode": card["episode_id"]} for card in site.ask("episodes", {"q": "traj = 4"})["cards"])
        assert (site.ask("episode", fourth)["bytesToFetch"] is None) == (origin == "folder")
        if origin == "repo":
            site.ask("fetch", fourth, method="POST")
        assert [card["hasFiles"] for card in site.ask("episodes", {"q": "traj = 4"})["cards"]] == [True]
        marks = [read_mark(frame) for frame in decode(site.get("/film", fourth).content)]
        assert marks == [(4, 0, step) for step in range(recorded.LENGTHS[4])]
        for page in (site.get("/episode", fourth), site.get("/sample", {"export": "mugs/lerobot", "index": 0})):
            assert ("<canvas" in page.text, ".tar" in page.text.partition("<script")[0]) == (True, False)


def test_a_home_of_the_first_release_opens(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/home-1.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    with browsing(tmp_path / "home") as site:
        listing = site.ask("episodes", {"q": "mug"})
        assert (listing["isOutdated"], [card["valid"] for card in listing["cards"]]) == (True, [True, True, False])
        assert mark_in_picture(site, listing["cards"][1]["episode_id"])[0] == 2
        assert site.ask("proposals", {"words": "mug"})["proposals"] != []
        assert site.ask("plan", {"q": "success"})["episodes_known"] > 0
        names = site.ask("exports")
        assert len(names) == 5
        for name in names:
            page = site.get("/sample", {"export": name, "index": 0}).text
            assert ("<canvas" in page, 'id="warnings"' in page) == (True, False), name
