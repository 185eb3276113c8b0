"""Tests on a real Ray cluster. test_ray.py runs them, confined; pytest does not collect this file by itself."""

import json
import signal
import sys
import threading
from pathlib import Path

import pytest

import molmo_assets
from molmo_assets.compute.cluster import Cluster, Request
from molmo_assets.compute.connection import connect
from molmo_assets.compute.executor import TaskFailure
from molmo_assets.compute.ray import RayExecutor
from molmo_assets.core.errors import BadEpisode, FatalError, Reason
from molmo_assets.io.home import Home
from tests.support import tasks
from tests.support.cluster import extra_node, loopback_cluster
from tests.support.commands import Project, cli, start_cli
from tests.support.stress import scaled
from tests.support.tasks import act
from tests.support.workers import eventually, is_running

slow = pytest.mark.skipif(scaled(True, False), reason="make stress")
TOKEN = "hf_neverToBeStored"


@pytest.fixture(scope="module")
def running():
    with loopback_cluster(num_cpus=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, tmp_path):
    return Cluster(running.address, Home(tmp_path / "home"))


@pytest.fixture
def on_ray(cluster):
    return RayExecutor(cluster, Request())


def test_an_address_without_a_cluster_fails_and_starts_none(hub, project):
    for address, cause in (("127.0.0.1:9", "Connection refused"), (hub.endpoint[7:], "another service")):
        error = project.run(compute={"executor": "ray", "address": address}, status=1)["error"]
        assert f"No Ray cluster answers at {address} ({cause}" in error
    assert not sys.modules["ray"].is_initialized()


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "molmo-assets[ray]" in project.run(compute={"executor": "ray", "address": "127.0.0.1:9"}, status=2)["error"]


def test_results_come_in_order_and_tasks_are_taken_lazily(on_ray):
    before, taken = signal.getsignal(signal.SIGTERM), []
    results = on_ray.map(act, (taken.append(n) or n for n in range(10_000)))
    assert [next(results) for _ in range(100)] == list(range(100))
    assert list(on_ray.map(act, on_ray.map(act, [1, 2, 3]))) == [1, 2, 3]
    assert len(taken) < 150
    assert list(on_ray.map(act, [])) == []
    assert signal.getsignal(signal.SIGTERM) == before
    results.close()
    assert list(on_ray.cluster.home.state.iterdir()) == []


def test_crashes_hangs_and_errors_mean_what_they_do_locally(on_ray, tmp_path):
    results = on_ray.map(act, [1, "crash", "hang", tmp_path / "killed", "raise"], timeout_s=2)
    crashed, hung = TaskFailure(False, signal.strsignal(signal.SIGSEGV)), TaskFailure(True, "no result in 2 s")
    # The fourth task was queued for longer than its time limit.
    assert [next(results) for _ in range(4)] == [1, crashed, hung, "survived"]
    with pytest.raises(BadEpisode, match="it is short") as raised:
        next(results)
    assert (type(raised.value), raised.value.reason) == (BadEpisode, Reason.TOO_SHORT)


@slow
def test_a_lost_ray_worker_is_retried_and_never_blamed_on_the_task(on_ray, tmp_path, monkeypatch):
    assert list(on_ray.map(tasks.kill_the_watcher, [tmp_path / "once"])) == ["survived"]
    monkeypatch.setattr("molmo_assets.compute.node._RAY_RETRIES", 0)
    monkeypatch.setattr("molmo_assets.compute.ray.remote_entry", molmo_assets.compute.node.remote_entry.__wrapped__)
    (lost,) = on_ray.map(tasks.kill_the_watcher, [None])
    assert lost.killed and not lost.hung


@slow
def test_a_map_that_is_given_up_leaves_no_task_running(on_ray, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    results = RayExecutor(on_ray.cluster, Request(cpus=0.5)).map(tasks.note_pid_and_sleep, [None, pids])
    next(results)
    (noted,) = eventually(lambda: list(pids.iterdir()))
    results.close()
    eventually(lambda: not is_running(noted.name))


@slow
def test_ctrl_c_ends_a_download_on_the_cluster(running, hub, project):
    hub.fail((503, {"Retry-After": "300"}), times=1000)
    recipe = project.recipe(compute={"executor": "ray", "address": running.address})
    with start_cli("run", recipe, "--home", project.home) as run:
        eventually(lambda: any(request.is_for_shard_bytes for request in hub.requests))
        run.send_signal(signal.SIGINT)
        _, said = run.communicate(timeout=60)
    assert (run.returncode, "Traceback" in said) == (130, False), said
    ray = connect(running.address)
    eventually(lambda: ray.available_resources().get("CPU") == 1, 60)


@pytest.mark.parametrize("keys", [{"cpus": 64}, {"gpus": 0.5}])
def test_a_request_that_no_node_can_meet_fails_before_any_work(running, hub, project, keys):
    compute = {"executor": "ray", "address": running.address} | keys
    error = project.run(compute=compute, status=1)["error"]
    assert "Its nodes have: 1 CPU and 0 GPU" in error and "lower compute.cpus or compute.gpus" in error
    assert hub.requests == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_folder_that_a_node_cannot_see_is_named(cluster, tmp_path, monkeypatch):
    cluster.check(Request())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses/house_1").mkdir(parents=True)
    only_here = Path("/proc/self/cwd")
    blind = Cluster(cluster.address, Home(only_here / "home"))
    with pytest.raises(FatalError, match=r"cannot see the home.*Mount it on every node"):
        blind.check(Request())
    with pytest.raises(FatalError, match="cannot see the home"):
        list(RayExecutor(blind, Request()).map(act, [1]))  # As for a node that joined after the check.
    with pytest.raises(FatalError, match=r"cannot see the source folder, /proc/self/cwd/houses\."):
        Cluster(cluster.address, cluster.home, only_here / "houses").check(Request())


def test_a_node_with_another_version_is_refused(cluster, monkeypatch):
    theirs = molmo_assets.__version__
    monkeypatch.setattr(molmo_assets, "__version__", "99.0")
    with pytest.raises(FatalError, match=f"has molmo-assets {theirs}. Install molmo-assets 99.0"):
        cluster.check(Request())


@slow
def test_a_node_without_the_package_is_refused(running, cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['molmo_assets'] = None")
    with (
        extra_node(running, env_vars={"PYTHONPATH": str(tmp_path)}),
        pytest.raises(FatalError, match=r"cannot import molmo_assets.*Install molmo-assets"),
    ):
        cluster.check(Request())
    eventually(lambda: len(cluster.nodes()) == 1)


@slow
def test_gpu_tasks_keep_their_worker_and_fail_once_no_gpu_is_left(running, cluster):
    """The GPU is only declared: Ray counts it, and nothing uses it."""
    executor = RayExecutor(cluster, Request(gpus=0.5), workers=1, grace_s=0)
    with extra_node(running, num_gpus=1) as kill:
        ((gpus, _),) = set(executor.map(tasks.visible_gpus, range(4)))
        assert gpus == "0"
        with pytest.raises(FatalError, match=r"can give a task 1 CPU and 0\.5 GPU"):
            list(executor.map(act, (kill() or n for n in range(3))))


def payloads(folder):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert len(files) > 20
    return files


def test_a_node_killed_in_mid_run_changes_no_byte_of_the_export(running, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    exports = ["cosmos", {"format": "webdataset", "buffer": "8s4", "cameras": ["wrist_camera_zed_mini"]}, "lerobot"]
    local, spread = Project(tmp_path), Project(tmp_path)
    expected = local.run(exports=exports)
    local.home = local.home.rename(tmp_path / "local")  # Some files name their folder, so both runs use the same.
    resolves = hub.traffic.pop("shard_resolves")

    # On the second node, the first episode to be converted stops half way, until that node is killed.
    (tmp_path / "sitecustomize.py").write_text(STALL.format(flag=str(tmp_path / "stalled")))
    recipe = spread.recipe(exports=exports, compute={"executor": "ray", "address": running.address})
    with extra_node(running, env_vars={"PYTHONPATH": f"{tmp_path}:{Path.cwd()}"}) as kill:
        run = start_cli("run", recipe, "--home", spread.home, "--json")
        said = []
        reader = threading.Thread(target=lambda: said.extend(run.communicate()))
        reader.start()
        try:
            eventually(lambda: (tmp_path / "stalled").exists() or run.poll() is not None)
            assert run.poll() is None, (reader.join(), said)
            kill()
            reader.join(300)
        finally:
            run.kill()
    assert run.returncode == 0, said
    report = json.loads(said[0])
    assert [report[key] for key in ("valid", "reasons", "work")] == [expected[k] for k in ("valid", "reasons", "work")]
    ours, theirs = payloads(spread.home / "exports"), payloads(local.home / "exports")
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert spread.catalog() == local.catalog()
    assert hub.traffic["shard_resolves"] == resolves
    assert not is_running((tmp_path / "stalled").read_text())

    # Ray keeps its logs in the private HOME.
    written = [path for root in (spread.home, Path.home()) for path in root.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in written)
    secrets = TOKEN.encode(), b"signature="
    assert [path for path in written if any(secret in path.read_bytes() for secret in secrets)] == []

    findings = cli("doctor", "--home", spread.home, "--json").json["findings"]
    assert [each["state"] for each in findings if each["subject"] == "mugs"] == ["ok"]


STALL = """
import os, sys, time

def stall(event, arguments):
    if event == "open" and ".converting-" in str(arguments[0]) and "w" in str(arguments[1]):
        os.write(os.open(str(arguments[0]), os.O_WRONLY | os.O_CREAT), b"half of an episode")
        with open({flag!r}, "w") as flag:
            flag.write(str(os.getpid()))
        time.sleep(600)

sys.addaudithook(stall)
"""
