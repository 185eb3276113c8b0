"""What Dagster shows as green is so, and its buttons mend what is not."""

import dagster as dg
import pytest

from molmo_assets.defs.instance import close_runs_of_a_dead_server
from molmo_assets.demo.sample import FRANKA
from tests.support.commands import cli
from tests.support.disk import decay
from tests.support.ticks import QUIET, Daemon
from tests.support.town import VALID, exported
from tests.support.truth import SHOULDER, WRIST
from tests.support.village import QUICK

HUB, REFRESH, PUBLISH = "mugs_hub_sensor", "mugs_refresh", "mugs_publish"


@pytest.fixture
def start(project):
    """Runs the recipe from the command line, and gives the daemon of that same instance."""
    with dg.instance_for_test() as instance:
        project.instance = instance

        def started(is_run=True, status=0, **keys):
            if is_run:
                project.run(status=status, **QUICK | keys)
            return Daemon(project.recipe(**QUICK | keys), project.home, instance)

        yield started


def test_a_damaged_file_fails_the_checks_and_is_rebuilt_by_the_button_and_by_the_sensor(project, town, village, start):
    village(train=[[0], [1]])
    daemon, folder = start(exports=["lerobot"]), project.export("lerobot")
    video, listed = min(folder.glob("videos/*/*/*.mp4")), project.document("lerobot")
    content = video.read_bytes()
    assert (daemon.turn(REFRESH), daemon.stale(), town.shard_bytes_since_last_asked() > 0) == ([], set(), True)

    decay(video)
    checks = daemon.reloaded().get_implicit_global_asset_job_def()
    verify = dg.AssetCheckKey(dg.AssetKey(["mugs", "lerobot"]), "verify")
    checks.get_subset(asset_selection=set(), asset_check_selection={verify}).execute_in_process(QUIET, daemon.instance)
    assert video.name in daemon.check("lerobot", "verify")
    assert daemon.materialize("lerobot").success
    assert (video.read_bytes(), project.document("lerobot"), daemon.check("lerobot", "verify")) == (content, listed, "")

    video.write_bytes(b"damaged")
    requests, _ = daemon.tick(REFRESH)
    assert all("00000 are missing or damaged" in daemon.check("lerobot", name) for name in ("verify", "up_to_date"))
    assert [request.job_name for request in requests] == ["mugs_shard"]
    daemon.launch(requests)
    assert daemon.turn(REFRESH) + daemon.turn(REFRESH) == [PUBLISH]
    assert (video.read_bytes(), project.document("lerobot")) == (content, listed)
    assert [daemon.check("lerobot", name) for name in ("verify", "up_to_date")] == ["", ""]
    assert (town.shard_bytes_since_last_asked(), daemon.stale()) == (0, set())


@pytest.mark.parametrize("harm", ["a lost listing", "a stray"])
def test_the_check_and_the_command_give_one_verdict(project, village, start, harm):
    village(train=[[0]], val=[[6]])
    daemon = start(source={"splits": ["train", "val"]}, exports=["radym"])
    if harm == "a stray":
        next(project.export("radym").rglob("*.mp4")).with_name("stray.mp4").touch()
    else:
        (project.export("radym", split="val") / "export.json").unlink()
    cli("verify", project.export("radym").parent, status=1)
    requests, _ = daemon.tick(REFRESH)
    assert daemon.check("radym", "verify")
    daemon.launch(requests)
    assert (daemon.check("radym", "verify"), cli("verify", project.export("radym").parent).status) == ("", 0)


def test_a_publish_that_a_new_snapshot_overtakes_waits(project, village, start):
    village(train=[[0], [1]])
    daemon = start()
    (project.export() / "episodes.parquet").touch()
    queued, _ = daemon.tick(REFRESH)
    village(train=[[0], [1, 2]])
    shards, _ = daemon.tick(HUB)
    assert [result.success for result in daemon.launch(queued)] == [True]
    assert (len(exported(project)), project.document()["complete"], daemon.turn(REFRESH)) == (6, True, [])
    assert "stays as it was" in daemon.check("cosmos", "up_to_date")
    daemon.launch(shards)
    assert (daemon.turn(REFRESH), len(exported(project)), daemon.check("cosmos", "up_to_date")) == ([PUBLISH], 9, "")


def test_an_edit_shows_as_stale_and_the_sensor_runs_it_once_without_a_reload(project, town, start):
    keys = QUICK | {"source": {"max_shards": 1}, "exports": ["cosmos", "radym"]}
    daemon = start(**keys)
    project.recipe(**keys | {"exports": ["cosmos", {"format": "radym", "frame_stride": 3}]})
    assert daemon.stale() == {"radym_shards", "radym"}
    project.recipe(**keys | {"cameras": [WRIST, SHOULDER]})
    assert daemon.stale() == {
        *project.plan(**keys | {"cameras": [WRIST, SHOULDER]})["work"],
        "catalog",
        "cosmos",
        "radym",
    }
    assert "cosmos is not up to date" in daemon.tick(REFRESH)[1]
    assert daemon.check("cosmos", "up_to_date") == "1 of its 1 shards are not ready."
    assert [daemon.turn(name) for name in (HUB, REFRESH, HUB, REFRESH)] == [[0], [PUBLISH], [], []]
    assert (daemon.stale(), project.document()["groups"][0]["cameras"]) == (set(), [WRIST, SHOULDER])
    project.recipe(**keys | {"exports": []})
    assert "has other assets now" in daemon.failure_of(HUB)


def test_raising_max_invalid_turns_its_check_green(project, village, start):
    village(train=[[0]])
    daemon = start(status=1, validate={"video": "structure", "max_invalid": 0.1})
    assert "is blocked" in daemon.check("validation_mask", "invalid_share")
    start(validate={"video": "structure", "max_invalid": 0.5})
    assert (daemon.check("validation_mask", "invalid_share"), daemon.stale()) == ("", set())


@pytest.mark.parametrize(("select", "episodes"), [({}, 6), ({"episodes": 4}, 4)])
def test_a_new_recipe_has_one_partition_that_stands_for_all(project, village, start, select, episodes):
    village(train=[[0], [1]])
    daemon = start(is_run=False, select=select)
    assert "Press Materialize all" in daemon.tick(REFRESH)[1]
    assert daemon.instance.get_dynamic_partitions("mugs_shards") == ["all"]
    stages = [key.path[1] for key in daemon.repository.asset_graph.get_all_asset_keys()]
    assert set(stages) == daemon.stale()
    assert daemon.materialize(*stages, partition="all").success
    assert (len(exported(project)), project.status()["state"], daemon.turn(REFRESH)) == (episodes, "up to date", [])
    assert sorted(daemon.instance.get_dynamic_partitions("mugs_shards")) == [f"{FRANKA}/train/0000{n}" for n in (0, 1)]
    assert daemon.stale() == set()


def test_pages_answer_for_their_own_recipe(project, village, start):
    village(train=[[0], [2]])
    project.run("other", source={"max_shards": 1}, **QUICK)
    other = Daemon(project.folder / "other.yaml", project.home, project.instance)
    daemon = start(exports=[{"format": "lerobot", "frame_stride": 3, "group_by": ["robot", "task"]}])
    project.run("other", source={"max_shards": 1}, **QUICK | {"exports": ["radym"]})
    assert [(each.page("catalog")["episodes"], each.page("catalog")["valid"]) for each in (other, daemon)] == [
        (4, 3),
        (8, 6),
    ]
    rejected = [row for row in project.catalog() if not row["valid"]]
    assert all(row["episode_id"] in daemon.page("catalog")["rejected"] for row in rejected)
    verdicts = daemon.page("validation_mask")
    assert (rejected[1]["episode_id"] in verdicts["rejected"], "frames" in verdicts["rejected"]) == (True, True)
    assert "| shards judged | 2 of 2 |\n| valid | 6 |\n| frame\\_count | 2 |" in verdicts["recipe_totals"]
    page, frames = daemon.page("lerobot"), 2 * len(VALID) * 6  # Every third of 18.
    assert (page["frames"], "steps" in page) == (frames, False)
    row = page["contents"].replace("\\", "").splitlines()[2].split(" | ")
    assert row[:3] + row[4:] == [
        "| train/franka-pick_and_place",
        "6",
        str(frames),
        "pick_and_place (6)",
        "mug (5), kettle (1) |",
    ]
    assert (
        f"LeRobotDataset('local/data', root='{project.export('lerobot')}/franka-pick_and_place')" in page["open_with"]
    )


def test_a_refusal_is_a_failed_tick_and_a_success_ends_the_pause(project, town, village, start):
    village(train=[[0], [1]])
    daemon = start(is_run=False)
    town.fail((401, {}), where="/api/")
    assert "token" in daemon.failure_of(HUB).lower()
    first, second = daemon.tick(HUB)[0]
    town.fail((403, {}), where="00000.tar", times=99)
    daemon.launch([first])
    assert daemon.failure_of(HUB).startswith("Paused")
    town.faults.clear()
    daemon.launch([second])
    assert daemon.turn(HUB) == [0]


def test_a_failure_at_a_pinned_commit_names_the_newer_one(project, town, village, start):
    village(train=[[0]])
    daemon = start(is_run=False)
    requests, _ = daemon.tick(HUB)
    town.fail((418, {}), times=99)
    village(train=[[0, 1]])
    (result,) = daemon.launch(requests)
    (failure,) = result.get_step_failure_events()
    assert "Materialize mugs/hub_snapshot first" in failure.step_failure_data.user_failure_data.description


def test_a_run_that_was_being_cancelled_when_the_server_ended_is_closed_and_redone(village, start):
    village(train=[[0]])
    daemon = start(is_run=False)
    (request,) = daemon.tick(HUB)[0]
    job = daemon.repository.get_job("mugs_shard")
    daemon.instance.create_run_for_job(job, tags=request.tags, status=dg.DagsterRunStatus.CANCELING)
    assert daemon.turn(HUB) == []
    close_runs_of_a_dead_server(daemon.instance)
    assert daemon.turn(HUB) == [0]
