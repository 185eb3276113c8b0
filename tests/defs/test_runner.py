"""How `run` ends when something is wrong."""

import json
import os
import signal
import subprocess
import time

import pytest
import zstandard

from molmo_assets.demo.packing import house_package, tar_bytes, write_split
from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import tasks, truth
from tests.support.commands import cli, start_cli
from tests.support.editing import edit
from tests.support.truth import STORED, WRIST
from tests.support.workers import eventually, is_running


def test_a_failed_shard_does_not_stop_the_others(hub, project):
    hub.fail((418, {}), where="train_shards/00000.tar", times=50)
    report = project.run(status=1)
    ((shard, stage),) = [(failure["shard"], failure["stage"]) for failure in report["failures"]]
    assert (shard, stage, report["state"]) == (f"{FRANKA}/train/00000", "downloaded", "failed")
    assert truth.serials_in_cosmos(project.export()) == {6}
    assert (project.document()["complete"], project.document()["missing_shards"]) == (False, [shard])
    assert "the server answered 418" in cli("status", "--home", project.home).out
    hub.faults.clear()
    assert project.run()["work"]["downloaded"] == 1
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN


def test_a_final_refusal_stops_the_run_at_once(hub, project):
    hub.fail((402, {"X-Error-Code": "EgressLimitReached"}), where=".tar", times=50)
    (failure,) = project.run(status=1)["failures"]
    assert "allowance is used up" in failure["error"]
    assert not any("00001.tar" in request.path for request in hub.requests)


def test_ctrl_c_ends_the_run_without_a_traceback(hub, project):
    hub.fail("stall", times=20)
    with start_cli("run", project.recipe(), "--home", project.home) as run:
        while run.poll() is None and not any(request.is_for_shard_bytes for request in hub.requests):
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        _, errors = run.communicate()
    assert (run.returncode, "Traceback" in errors) == (130, False)
    assert not any("00001.tar" in request.path for request in hub.requests)


def test_max_invalid_blocks_a_shard_and_raising_it_judges_nothing_again(hub, project):
    (failure,) = project.run(validate={"max_invalid": 0.3}, status=1)["failures"]
    assert "00001 is blocked: 50% of its episodes are invalid (1 row_unreadable)" in failure["error"]
    assert truth.serials_in_cosmos(project.export()) == {1, 2, 3, 5}
    assert "validation_mask" not in project.run(validate={"max_invalid": 0.5})["work"]
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN


def test_odd_packages_and_broken_files_are_named_and_sink_nothing(hub, project, houses, tmp_path):
    STORED[3].h5(houses).write_bytes(b"not HDF5")
    edit(STORED[2], houses, lambda group: group.pop(f"obs/sensor_param/{WRIST}/cam2world_gl"))
    edit(STORED[1], houses, lambda group: group.pop("obs_scene"))
    logs = zstandard.compress(tar_bytes([("logs/run.txt", b"x"), ("valid_trajectory_index.json", b"stale")]))
    packages = [("house_1", house_package(STORED[1].h5(houses).parent)), ("logs", logs), ("none", b"")]
    write_split(tmp_path / "odd", FRANKA, "train", [[(0, f"{name}.tar.zst", content) for name, content in packages]])
    hub.publish(tmp_path / "odd")
    report = project.run()
    assert report["unreadable_files"] == 1
    assert (
        "house_1/trajectories_batch_2_of_2.h5 cannot be read" in project.catalog("packages")[0]["unreadable_files"][0]
    )
    assert [skipped["reason"] for skipped in project.document()["skipped"]] == ["camera_invalid"]
    assert truth.serials_in_cosmos(project.export()) == {1}
    assert json.loads(truth.read_cosmos(project.export())[0]["metas"])["framerate"] == 1000 / 66
    assert project.run()["work"] == {}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"source": {"configs": ["FrankaPickAndPlaceOmniCam"]}},
            f"source.configs: allenai/molmobot-data has no config 'FrankaPickAndPlaceOmniCam'. Did you mean '{FRANKA}'?",
        ),
        ({"source": {"splits": ["vall"]}}, "has no split 'vall'. Did you mean 'val'?"),
        ({"source": {"parts": [4]}}, "source.parts: there is no part 4 in what was chosen. Choose from: 0, 1."),
        (
            {"source": {"revision": "v9"}},
            "source.revision: allenai/molmobot-data at v9: the repo has no such revision.",
        ),
        ({"source": {"folder": "nowhere"}}, "nowhere is not a folder."),
        (
            {"exports": [{"format": "cosmos", "buffer": "40s20"}]},
            "exports[0].buffer: the cosmos format does not take this key.",
        ),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_before_any_shard_is_read(hub, project, keys, message):
    error = project.run(status=2, **keys)["error"]
    assert error.startswith(str(project.folder / "mugs.yaml"))
    assert message in error
    assert hub.traffic["shard_bytes"] == 0


def test_a_first_shard_that_lacks_a_camera_is_no_error_if_another_has_it(hub, project):
    report = project.run(source={"configs": [FRANKA, RBY1], "max_shards": 1}, cameras=["head_camera"])
    assert (report["state"], report["reasons"]["camera_missing"]) == ("up to date", 5)
    assert truth.serials_in_cosmos(project.export()) == truth.RBY1_TRAIN


@pytest.mark.parametrize("task", ["sources.verdicts.judge_one", "pipeline.exporting.export.convert_episode"])
def test_workers_killed_for_want_of_memory_cost_no_episode(hub, project, task):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"molmo_assets.{task}", tasks.be_killed)
        assert "use fewer workers" in project.run(source={"parts": [1]}, status=1)["failures"][0]["error"]
    project.run(source={"parts": [1]})
    assert truth.serials_in_cosmos(project.export()) == {6}


def test_robots_are_never_mixed_in_silence(hub, project):
    (failure,) = project.run(source={"configs": [FRANKA, RBY1], "max_shards": 1}, status=2)["failures"]
    assert "would mix robots: franka" in failure["error"]
    assert "group_by: [robot" in failure["error"]
    assert not list(project.export().rglob("*.json"))


def test_ctrl_c_during_a_download_leaves_no_process_and_no_half_package(hub, project):
    def second_shard_is_asked_for():
        return sum("00001.tar?" in request.path for request in hub.requests)

    hub.fail((503, {}), "00001.tar?", times=1000)
    with start_cli("run", project.recipe(), "--home", project.home, start_new_session=True) as run:
        eventually(second_shard_is_asked_for)
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True).stdout
        children = [pid for pid, parent in map(str.split, listing.splitlines()) if int(parent) == run.pid]
        os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
        _, said = run.communicate(timeout=60)
    assert (run.returncode, "Traceback" in said) == (130, False)
    assert children and not any(map(is_running, children))
    assert list(project.home.rglob(".unpacking-*")) == []
