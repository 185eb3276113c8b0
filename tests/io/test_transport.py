"""Every fault of the hub ends in the right bytes or a clear error."""

import json
from itertools import pairwise

import pytest
from huggingface_hub import HfApi, hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.defs.resources import HubResource
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.hub import retries
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.hub.retries import RequestBudget, SharedBudget
from molmo_assets.sources.molmobot.download import MAX_GAP_BYTES, merge_ranges
from molmo_assets.sources.molmobot.manifest import Release
from molmo_assets.sources.packages import Package
from tests.support.hubs import QUICK, REPO, FaultyHub

SHARD = f"{FRANKA}/train_shards/00000.tar"
START, END = 1000, 301_000


@pytest.fixture
def read(hub):
    def read_range(token=None):
        client = hub.client(token)
        return b"".join(Release(client, client.commit("main")).shard(FRANKA, "train", 0).chunks(START, END))

    return read_range


@pytest.fixture
def expected(sample_repo):
    return (sample_repo / SHARD).read_bytes()[START:END]


@pytest.fixture
def naps(monkeypatch):
    """A clock that only sleeping moves."""
    taken = []

    class Clock:
        sleep = staticmethod(taken.append)
        monotonic = time = staticmethod(lambda: sum(taken))

    monkeypatch.setattr(retries, "time", Clock)
    monkeypatch.setattr(retries, "sleep", Clock.sleep)
    return taken


def ranges_asked(hub):
    return [request.headers["Range"] for request in hub.requests if request.is_for_shard_bytes]


def test_the_stand_in_satisfies_the_hubs_own_client(hub, sample_repo, tmp_path):
    hub.page_size = 2
    api = HfApi(hub.endpoint)
    commit = api.dataset_info(REPO, revision="main").sha
    theirs = {file.path: file.size for file in api.list_repo_tree(REPO, repo_type="dataset", recursive=True)}
    assert theirs == {file.path: file.size for file in hub.client().files(commit)}
    fetched = hf_hub_download(REPO, SHARD, repo_type="dataset", endpoint=hub.endpoint, cache_dir=tmp_path)
    assert tmp_path.joinpath(fetched).read_bytes() == (sample_repo / SHARD).read_bytes()


@pytest.mark.parametrize("fault", ["drop", "stall"])
def test_a_broken_body_resumes_from_the_byte_reached(hub, read, expected, fault):
    hub.fail(fault, times=2)
    assert read() == expected
    assert ranges_asked(hub) == ["bytes=1000-300999", "bytes=151000-300999", "bytes=226000-300999"]


@pytest.mark.parametrize("fault", ["ignore_range", "wrong_range", "gzip", (500, {}), (503, {}), (416, {})])
def test_a_passing_fault_is_retried(hub, read, expected, fault):
    hub.fail(fault, times=3)
    assert read() == expected
    assert (len(ranges_asked(hub)), hub.traffic["shard_resolves"]) == (4, 1)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ignore_range", "ignores the Range header"),
        ("wrong_range", "sent 'bytes 1001-301000/"),
        ("trickle", "the connection broke"),
        ("expire", "link is refused (403)"),
        ((502, {}), "answered 502"),
        ((416, {}), "answered 416"),
    ],
)
def test_a_lasting_fault_ends_after_a_bounded_number_of_tries(hub, read, fault, cause):
    hub.fail(fault, times=100)
    with pytest.raises(MolmoAssetsError, match=f"{SHARD}: gave up after 8 tries") as raised:
        read()
    assert cause in str(raised.value)
    assert "signature" not in str(raised.value)
    assert len(ranges_asked(hub)) == 8


def test_an_expired_link_is_resolved_again(hub, read, expected):
    hub.fail("drop")
    hub.fail("expire")
    assert read() == expected
    assert hub.traffic["shard_resolves"] == 2


@pytest.mark.parametrize("where", ["/revision/", "/tree/", "/resolve/", ".tar?"])
def test_a_429_is_waited_out_for_as_long_as_it_asks(hub, read, expected, naps, where):
    hub.fail((429, {"RateLimit": '"resolvers";r=0;t=55'}), where)
    assert read() == expected
    assert sum(naps) == 55


def test_a_429_that_asks_for_hours_stops_the_run(hub, read, naps):
    hub.fail((429, {"Retry-After": "7200"}), "/resolve/")
    with pytest.raises(FatalError, match=r"rate limit.*HF_TOKEN"):
        read()
    assert sum(naps) == 0


def test_the_budget_keeps_every_window_within_the_limit(naps):
    budget, times = RequestBudget(3, window_s=300), []
    for _ in range(8):
        budget.spend()
        times.append(sum(naps))
    assert times == [0, 0, 0, 300, 300, 300, 600, 600]


def test_budgets_that_share_a_file_keep_within_the_limit_together(naps, tmp_path):
    budgets, times = [SharedBudget(tmp_path / "budget.json", 3) for _ in range(2)], []
    for budget in budgets * 4:
        budget.spend()
        times.append(sum(naps))
    assert times == [0, 0, 0, 300, 300, 300, 600, 600]
    budgets[0].pause(55)
    budgets[1].spend()
    assert sum(naps) == 655


def test_processes_that_spend_at_once_are_all_counted(executor, tmp_path):
    assert list(executor.map(SharedBudget.spend, [SharedBudget(tmp_path / "budget.json", 100)] * 60)) == [None] * 60
    assert len(json.loads((tmp_path / "budget.json").read_text())["sent"]) == 60


@pytest.mark.parametrize(
    ("stored", "wait_s"), [("{", 0), ('{"format_version": 1, "at": 1e9, "sent": [1e9], "closed_until": 1e9}', 300)]
)
def test_a_damaged_file_or_a_wrong_clock_costs_at_most_one_window(naps, tmp_path, stored, wait_s):
    (tmp_path / "budget.json").write_text(stored)
    SharedBudget(tmp_path / "budget.json", 1).spend()
    assert sum(naps) == wait_s


def test_runs_in_one_home_count_their_requests_there_without_the_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    for _ in range(2):
        with HubResource(home=str(tmp_path)).connect(REPO) as client:
            client.commit("main")
    (file,) = tmp_path.glob("state/hub/*.json")
    assert len(json.loads(file.read_text())["sent"]) == len(hub.requests) == 2
    assert "hf_secret" not in file.name + file.read_text()


@pytest.mark.parametrize("where", ["/revision/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (401, "", "token is valid"),
        (402, "EgressLimitReached", "raise your plan"),
        (403, "GatedRepo", "Accept its terms"),
        (404, "RepoNotFound", "Check the repo's name"),
    ],
)
def test_a_refusal_stops_at_once_with_the_remedy(hub, read, where, status, code, remedy):
    hub.fail((status, {"X-Error-Code": code}), where, times=5)
    with pytest.raises(FatalError, match=remedy) as raised:
        read("hf_secret")
    assert "hf_secret" not in str(raised.value) + repr(hub.client("hf_secret"))
    assert len(hub.faults) == 4


def test_no_network_stops_at_once(naps):
    with pytest.raises(FatalError, match=r"127\.0\.0\.1:9 cannot be reached"):
        Hub(REPO, "http://127.0.0.1:9", None, QUICK).commit("main")
    assert sum(naps) == 0


def test_a_page_that_is_not_the_hubs_is_said_to_be_so(hub, read):
    hub.fail((200, {}, b"<html>Log in to this network</html>"), "/revision/")
    with pytest.raises(FatalError, match="does not answer as a hub does"):
        read()


def test_a_redirect_within_the_hub_keeps_the_token_and_a_link_never_gets_it(hub, read, expected):
    moved = f"/datasets/{REPO}/resolve/{hub.branches['main']}/{SHARD}?moved"
    hub.fail((307, {"Location": moved}), "/resolve/")
    assert read("hf_secret") == expected
    assert [request.headers.get("Authorization") for request in hub.requests[-2:]] == ["Bearer hf_secret", None]
    assert "%7Eok" in hub.requests[-1].path  # Exactly as it was signed, though "~" means the same.
    assert hub.requests[-1].headers["Accept-Encoding"] == "identity"


def test_a_manifest_with_the_wrong_checksum_is_refused(hub):
    hub.fail("garble", ".parquet?")
    client = hub.client()
    with pytest.raises(MolmoAssetsError, match="another checksum"):
        Release(client, client.commit("main")).manifest(FRANKA, "train")


@given(st.lists(st.tuples(st.sampled_from([0, 512, 10**6]), st.integers(0, 5000)), max_size=30), st.integers(0, 20_000))
def test_merged_ranges_cover_each_package_once_and_waste_little(layout, limit):
    packages, end = [], 0
    for gap, size in layout:
        packages.append(Package("C", "train", str(len(packages)), 0, end + gap, size, size, 0))
        end += gap + size
    spans = merge_ranges(packages, limit)
    assert [package for span in spans for package in span] == packages
    for span in spans:
        assert len(span) == 1 or span[-1].end - span[0].offset <= limit
        assert all(after.offset - before.end <= MAX_GAP_BYTES for before, after in pairwise(span))
    for before, after in pairwise(spans):
        assert after[0].offset - before[-1].end > MAX_GAP_BYTES or after[0].end - before[0].offset > limit


def test_a_mirror_that_redirects_to_the_hub_is_followed_without_the_token(hub, sample_repo, expected):
    with FaultyHub(REPO, sample_repo) as mirror:
        target = f"{hub.endpoint}/datasets/{REPO}/resolve/{hub.branches['main']}/{SHARD}"
        mirror.fail((302, {"Location": target}), "/resolve/")
        client = mirror.client("hf_secret")
        assert b"".join(Release(client, client.commit("main")).shard(FRANKA, "train", 0).chunks(START, END)) == expected
    assert [request.headers.get("Authorization") for request in hub.requests] == [None, None]
