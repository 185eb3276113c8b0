"""`plan`'s ranges hold what then happens."""

import random
import shutil
from types import SimpleNamespace

import pytest

from molmo_assets.core.errors import FatalError
from molmo_assets.pipeline.forecasting.prospects import Observed, by_filter, by_quota
from molmo_assets.recipe.settings import Select
from molmo_assets.sources.packages import Package
from tests.support.commands import cli
from tests.support.reports import report_of
from tests.support.ticks import Daemon
from tests.support.village import QUICK


def drawn(seed, match):
    """Packages in a fair order, whose sizes follow their episodes as in the release."""
    noise, packages = random.Random(seed), []
    for number in range(3000):
        episodes = min(60, int(noise.lognormvariate(1.3, 0.9)))
        size = int(episodes * noise.lognormvariate(15, 0.4)) + 100
        fitting = ["id"] * sum(noise.random() < match for _ in range(episodes))
        packages.append(
            (Package("c", "train", str(number), 0, 0, size, size, 0), Observed(size, episodes, fitting, None))
        )
    return packages


def holds(bounds, amount):
    return bounds.least <= amount <= bounds.most


@pytest.mark.parametrize(("match", "sampled"), [(0.3, 0), (0.3, 20), (0.05, 100), (0.003, 100), (0.9, 50)])
def test_a_samples_range_holds_the_truth_of_drawn_sources(match, sampled):
    job = SimpleNamespace(recipe=SimpleNamespace(select=Select(where="x", rare=True)))
    for seed in range(8):
        packages = drawn(seed, match)
        sample, rest = [seen for _, seen in packages[:sampled]], packages[sampled:]
        refs = [(None, package) for package, _ in rest]
        matched = [seen for _, seen in rest if seen.fitting]
        prospect = by_filter(job, refs, sample)
        assert holds(prospect.bytes, true := sum(seen.size for seen in matched))
        assert holds(prospect.episode_bytes, sum(seen.size * len(seen.fitting) / seen.episodes for seen in matched))
        assert sampled < 50 or match < 0.05 or prospect.bytes.most < 5 * true

        missing, fetched, reached = 200, 0, 0
        while missing > 0 and reached < len(rest):
            seen, reached = rest[reached][1], reached + 1
            missing, fetched = missing - min(2, len(seen.fitting)), fetched + seen.size * bool(seen.fitting)
        prospect = by_quota(job, refs, sample, 200, 0)
        assert holds(prospect.bytes, fetched)
        assert len(prospect.surely_scouted) <= reached <= len(prospect.perhaps_scouted)


@pytest.mark.parametrize(
    ("select", "flags"),
    [
        ({"where": "object = 'kettle'"}, []),
        ({"where": "success", "episodes": 5}, ["--sample", 2]),
        ({"episodes": 2, "balance": "object"}, []),
    ],
)
def test_the_ranges_hold_the_run(town, project, executor, select, flags):
    keys = QUICK | {"source": {"max_shards": 2}, "select": select}
    outlook = cli("plan", project.recipe(**keys), "--home", project.home, "--json", *flags).json
    assert not list(project.home.rglob("*.mp4")) + list(project.home.glob("state/recipes/*/*"))
    town.traffic.clear()
    project.bare(executor, **keys)
    size = sum(path.stat().st_size for path in project.export().rglob("*.tar"))
    truths = town.traffic["shard_bytes"], town.traffic["shard_requests"], town.traffic["shard_resolves"] + 1
    bounds = [outlook["ranges"][name] for name in ("bytes", "range_requests", "hub_requests")]
    assert [(each, true) for each, true in zip(bounds, truths, strict=True) if not each[0] <= true <= each[1]] == []
    if flags:
        (export,) = outlook["exports"]
        assert export["is_measured"] and size / 8 < export["bytes"][0] <= size <= export["bytes"][1] < 8 * size
        assert (outlook["sample"]["episodes"], outlook["sample"]["matching_episodes"]) == (8, 6)
    assert project.plan(**keys)["exports"][0]["bytes"] == [size, size]


def test_a_run_that_cannot_fit_says_so_before_it_reads_a_shard(town, project, executor, monkeypatch):
    """Each shard alone would fit."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12_000_000))
    assert "cannot fit on the disk" in project.plan()["warnings"][0]
    with pytest.raises(FatalError, match=r"cannot fit on the disk: it needs at least .* 12.0 MB is free"):
        project.bare(executor)
    assert town.traffic["shard_resolves"] == 0
    assert project.bare(executor, source={"max_shards": 1}, **QUICK)["downloaded"] == 1


def test_offline_only_the_shards_on_disk_must_fit(town, project, executor, monkeypatch):
    town.fail((404, {"X-Error-Code": "EntryNotFound"}), "_shards/0000", times=99)
    project.bare(executor, exports=[], goes_on=True, **QUICK)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12_000_000))
    (failure,) = report_of(project, executor).failures
    assert str(failure.error).startswith("6 of 6 shards must wait")


def test_a_quota_that_keeps_no_raw_files_gains_an_export_shard_by_shard(town, project, executor, monkeypatch):
    keys = {"source": {"max_shards": 2}, "select": {"episodes": 4, "per_house": 1}, "keep_raw": False}
    keys |= {"validate": {"video": "structure"}, "compute": {"shards": 1}}
    project.bare(executor, **keys)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6_000_000))
    assert project.bare(executor, exports=["cosmos", "radym"], **keys)["radym_shards"] == 2


def test_the_ui_lists_the_shards_of_a_recipe_that_cannot_fit_whole(town, project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12_000_000))
    assert "cannot fit on the disk" in project.run(status=1)["error"]
    assert Daemon(project.recipe(), project.home, project.instance).materialize("hub_snapshot").success
