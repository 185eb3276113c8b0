import shutil
from collections import defaultdict

import av
import pytest
import yaml

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.sources.lerobot import metadata
from tests.support.commands import cli
from tests.support.hubs import FaultyHub
from tests.support.lerobot import Reader
from tests.support.manual import blocks
from tests.support.recorded import CAMERAS, EPISODES_FILE, edit_info, edit_table

REPO = "me/cubes"
SOURCE = {"repo": REPO, "format": "lerobot", "configs": None}
WIPING = {"where": "instruction LIKE 'Wipe%'"}
FRONT = "videos/observation.images.front/chunk-000/file-000.mp4"


@pytest.fixture
def serve(monkeypatch, request):
    def start(folder):
        hub = FaultyHub(REPO, folder).__enter__()
        request.addfinalizer(hub.__exit__)
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        return hub

    monkeypatch.setattr(metadata, "EPISODES_PER_SHARD", 4)
    return start


@pytest.fixture
def run(project, executor):
    return lambda name="mugs", **keys: project.bare(executor, name, SOURCE, **{"exports": ["lerobot"]} | keys)


def video_bytes_sent(hub):
    """By file, the positions asked for since the last call."""
    sent = defaultdict(set)
    for request in hub.requests:
        if request.path.startswith("/storage/") and ".mp4" in request.path:
            start, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            sent[request.path.split("/", 3)[3].partition("?")[0]].update(range(start, last + 1))
    hub.requests.clear()
    return dict(sent)


def raw_files(project):
    return sorted("/".join(path.parts[-2:]) for path in (project.home / "raw").rglob("*") if path.is_file())


# Episodes 2 and 5 are frames 17 to 26 and 50 to 62. H.264 is stored a frame before it shows, which blurs their ends.
@pytest.mark.parametrize(
    ("kind", "frames"), [("3.0-av1", [*range(17, 27), *range(50, 63)]), ("3.0-h264", [*range(16, 28), *range(48, 63)])]
)
def test_only_the_chosen_episodes_bytes_of_a_shared_video_are_fetched(recorded, serve, project, run, kind, frames):
    hub = serve(recorded / kind)
    example = yaml.safe_load(blocks("docs/lerobot-source.md", "yaml")[0]) | {"name": "mugs"}
    assert example.pop("source") | {"configs": None} == SOURCE
    run(**example)
    assert Reader(project.export("lerobot")).trace({"front": 0}) == [2, 5]
    sent = video_bytes_sent(hub)
    assert list(sent) == [FRONT]
    with av.open(str(recorded / kind / FRONT)) as container:
        is_sent = [entry.pos + entry.size - 1 in sent[FRONT] for entry in container.streams.video[0].index_entries]
    assert [frame for frame, was_sent in enumerate(is_sent) if was_sent] == frames
    assert {row["traj"]: row["downloaded"] for row in project.catalog()} == {n: n in (2, 5) for n in range(6)}
    assert not run(select=WIPING, cameras=["front"])
    assert not video_bytes_sent(hub)


def test_a_quota_of_version_2_1_fetches_only_its_episodes_files(recorded, serve, project, run):
    hub = serve(recorded / "2.1-av1")
    run(select={"episodes": 2})
    serials = Reader(project.export("lerobot")).trace(CAMERAS)
    assert len(serials) == 2
    assert set(video_bytes_sent(hub)) == {
        f"videos/chunk-000/observation.images.{camera}/episode_{n:06d}.mp4" for n in serials for camera in CAMERAS
    }


def test_recipes_share_episodes_and_each_frees_only_its_own(recorded, serve, project, run):
    hub = serve(recorded / "3.0-av1")
    run("kept", select=WIPING, cameras=["front"], exports=[])
    held = raw_files(project)
    assert held == [f"episode_00000{n}/{name}" for n in (2, 5) for name in ("front.mp4", "rows.parquet")]
    video_bytes_sent(hub)
    run(select=WIPING, keep_raw=False, disk_budget="1MB")
    assert Reader(project.export("lerobot")).trace(CAMERAS) == [2, 5]
    assert FRONT not in video_bytes_sent(hub)
    assert raw_files(project) == held

    (video := next((project.home / "raw").rglob("front.mp4"))).write_bytes(bytes(len(sound := video.read_bytes())))
    run("kept", select=WIPING, cameras=["front"], exports=[])
    assert video.read_bytes() == sound


def test_faults_of_the_repo_cost_their_own_episodes_and_those_of_the_network_none(copy_of, serve, project, run):
    root = copy_of()
    edit_table(root / EPISODES_FILE, lambda rows: rows[1].update({"data/file_index": 9}))
    (root / "videos/observation.images.wrist/chunk-000/file-001.mp4").write_bytes(b"no video" * 100)
    hub = serve(root)
    for fault in ("drop", "expire", (503, {})):
        hub.fail(fault, ".mp4?")
    hub.fail("garble", "data/chunk-000/file-000.parquet?")
    with pytest.raises(MolmoAssetsError, match="another checksum"):
        run()
    run()
    assert not hub.faults
    assert Reader(project.export("lerobot")).trace(CAMERAS) == [0, 2, 3]
    reasons = {row["traj"]: row["reason"] for row in project.catalog() if row["reason"]}
    assert reasons == {1: "source_unreadable", 4: "video_unreadable", 5: "video_unreadable"}


def test_a_new_commit_fetches_only_the_shards_that_it_changes(copy_of, serve, project, run):
    edit_table(
        (early := copy_of("2.1-h264", "early")) / "data/chunk-000/episode_000004.parquet", lambda rows: rows.pop()
    )
    lines = (early / "meta/episodes.jsonl").read_text().splitlines()
    (early / "meta/episodes.jsonl").write_text("\n".join(lines[:5]))
    edit_info(early, lambda info: info.update(total_episodes=5, splits={"train": "0:5"}))
    hub = serve(early)
    run()
    assert Reader(project.export("lerobot")).trace(CAMERAS) == [0, 1, 2, 3]
    video_bytes_sent(hub)
    hub.publish(copy_of("2.1-h264", "late"))
    run()
    assert Reader(project.export("lerobot")).trace(CAMERAS) == list(range(6))
    assert {path[-5] for path in video_bytes_sent(hub)} == {"4", "5"}


def test_the_wrong_format_or_feature_is_refused_before_any_video(copy_of, serve, project, executor):
    hub = serve(root := copy_of())
    with pytest.raises(UsageError, match=r"set `source\.format: lerobot`"):
        project.bare(executor, source={"repo": REPO})
    with pytest.raises(UsageError, match=r"source\.options: me/cubes has no feature 'actions'.*mean 'action'"):
        project.bare(executor, source=SOURCE | {"options": {"action": "actions"}}, exports=[])
    refusal = cli("plan", project.recipe(source=SOURCE), "--home", project.home, status=2).err
    assert "cosmos needs poses" in refusal
    shutil.rmtree(root / "meta")
    hub.publish(root)
    with pytest.raises(UsageError, match=r"me/cubes has no meta/info\.json"):
        project.bare(executor, source=SOURCE, exports=[])
    assert not video_bytes_sent(hub)


def test_plan_fetches_only_metadata_and_the_page_names_no_tar(recorded, serve, project, run):
    hub, root = serve(recorded / "2.1-h264"), recorded / "2.1-h264"
    outlook = project.plan(source=SOURCE, exports=["lerobot"])
    assert outlook["bytes_to_fetch"] == sum(path.stat().st_size for path in root.rglob("episode_*"))
    assert outlook["hub_requests"] == 1 + 6 * 3
    assert not [request for request in hub.requests if "episode_0" in request.path]
    run(exports=[], cameras=["front"])
    cli("show", project.catalog()[0]["episode_id"], "--home", project.home, "--out", project.folder / "page.html")
    origin = (project.folder / "page.html").read_text().partition("Where it came from")[2].partition("</ol>")[0]
    assert (hub.branches["main"] in origin, ">repo<" in origin, ".tar" in origin) == (True, True, False)
