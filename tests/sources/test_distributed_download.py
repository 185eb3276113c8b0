"""Downloads on workers. Local ones stand in here; on_a_cluster.py uses Ray's."""

import pickle

import pytest
import zstandard

from molmo_assets.compute.executor import TaskFailure
from molmo_assets.core.errors import FatalError
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import tar_bytes, write_split
from molmo_assets.sources.molmobot import distributed_download as spreading
from molmo_assets.sources.molmobot.distributed_download import download_on
from molmo_assets.sources.molmobot.download import ShardDownload
from molmo_assets.sources.molmobot.download_log import DownloadLog
from molmo_assets.sources.molmobot.manifest import Release, packages_of
from tests.support.hubs import FaultyHandler

HOUSES = {f"house_{n}/traj.h5": bytes([n]) * 5000 for n in range(6)}


def package(name, files):
    return 0, name, zstandard.compress(tar_bytes(files))


class Counting(Progress):
    total = 0

    def advance(self, amount=1):
        self.total += amount


@pytest.fixture
def prepare(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(spreading, "MIN_SPAN_BYTES", 1)  # A task for each package.

    def prepared(*more):
        packages = [package(path.split("/")[0], [(path, content)]) for path, content in HOUSES.items()]
        write_split(tmp_path / "repo", "C", "train", [[*packages, *more]])
        release = Release(hub.client("hf_secret"), hub.publish(tmp_path / "repo"))
        remote = release.shard("C", "train", 0)
        download_log = DownloadLog(tmp_path / "raw", tmp_path / "ledger", remote.file.content)
        return ShardDownload(remote, download_log, packages_of(release.manifest("C", "train"), "C", "train"))

    return prepared


def on_disk(fetch):
    folder = fetch.download_log.root / "C/part0/train"
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_workers_fetch_with_one_link_and_never_see_the_token(hub, prepare, executor):
    class Tapped:
        def map(self, function, tasks):
            self.tasks = list(tasks)
            return executor.map(function, self.tasks)

    fetch, progress, tapped = prepare(), Counting(), Tapped()
    download_on(tapped, fetch, progress)
    assert (on_disk(fetch), fetch.fetched, fetch.errors) == (HOUSES, fetch.packages, [])
    assert progress.total == fetch.remote.bytes_read == hub.traffic["shard_bytes"]
    assert (len(tapped.tasks), hub.traffic["shard_resolves"]) == (6, 1)
    assert b"hf_secret" not in pickle.dumps(tapped.tasks)
    assert "signature" not in repr(tapped.tasks)


def test_an_expired_link_is_renewed_once_for_all_workers(hub, prepare, executor):
    fetch = prepare()
    hub.fail(None, times=2)
    hub.fail("expire")
    download_on(executor, fetch, Progress())
    assert (on_disk(fetch), len(fetch.fetched), fetch.errors) == (HOUSES, 6, [])
    assert hub.traffic["shard_resolves"] == 2


def test_a_link_that_is_always_refused_is_given_up(hub, prepare, executor):
    fetch = prepare()
    hub.fail((403, {}), times=1000)
    download_on(executor, fetch, Progress())
    (error,) = fetch.errors
    assert "gave up after 8 tries" in error and "signature" not in error


def test_a_fatal_refusal_on_a_worker_is_raised(hub, prepare, executor):
    fetch = prepare()
    hub.fail((402, {}))
    with pytest.raises(FatalError, match="raise your plan"):
        download_on(executor, fetch, Progress())


def test_a_hub_without_links_is_read_by_the_process_that_has_the_token(hub, prepare, monkeypatch):
    fetch = prepare()
    monkeypatch.setattr(
        FaultyHandler, "resolve", lambda self, commit, name: self.send_file(hub.commits[commit][name], {})
    )
    hub.requests.clear()
    download_on(None, fetch, Progress())
    assert (on_disk(fetch), len(fetch.fetched)) == (HOUSES, 6)
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_secret"}


def test_a_bad_package_is_named_while_the_rest_arrive(prepare, executor):
    fetch = prepare((0, "house_9", b"not zstd"))
    download_on(executor, fetch, Progress())
    assert (on_disk(fetch), ["house_9" in error for error in fetch.errors]) == (HOUSES, [True])


def test_a_lost_share_is_an_error(prepare):
    class Losing:
        def map(self, _, tasks):
            return (TaskFailure(False, "Killed", killed=True) for _ in tasks)

    fetch = prepare()
    download_on(Losing(), fetch, Progress())
    assert (fetch.fetched, len(fetch.errors)) == ([], 6)


def test_two_workers_that_write_the_same_file_are_found_out(prepare, monkeypatch):
    fetch = prepare(package("rival", [("house_0/traj.h5", b"another")]))

    class Unaware:
        """As when all the tasks begin before any has ended."""

        def map(self, function, tasks):
            with monkeypatch.context() as patch:
                patch.setattr(DownloadLog, "recorded_files", lambda _: {})
                return [function(task) for task in tasks]

    download_on(Unaware(), fetch, Progress())
    assert ["and so does part0/house_0" in error for error in fetch.errors] == [True]
    assert (on_disk(fetch), len(fetch.fetched)) == (HOUSES, 6)
