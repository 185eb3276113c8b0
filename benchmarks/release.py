"""A home of the release's size: 4,050 shards and 324,497 packages.

Only the first and the last shard are worked on. The others get receipts, which is all that is read of them here.
"""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import dagster as dg

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, command
from molmo_assets.defs.instance import open_instance
from molmo_assets.demo.packing import house_package, write_split
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import document_bytes
from molmo_assets.io.home import Home
from molmo_assets.pipeline.indexing.catalog_plan import plan_catalog
from molmo_assets.pipeline.planning import catalog_share, plan, publish_step, shard_steps, states_of
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import register
from tests.support import server
from tests.support.browser import chromium, open_tab
from tests.support.ticks import Daemon


def release(_: Path, work: Path, __: Path) -> Figures:
    repo, home = data.write_full_size_manifests(work / "repo"), Home(work / "home")
    package = house_package(data.write_small_house(work / "small"))
    for config in ("AFirst", "AWarm", "ZLast"):
        write_split(repo, config, "train", [[(0, "house_0.tar.zst", package)]])
    register(recipe := read_recipe(data.write_recipe(work, exports=["cosmos"])), home)
    with serving(repo), open_instance(home) as instance:
        daemon = Daemon(recipe.file, home.root, instance)
        yield "4,050 shards, the first sensor tick: seconds", "< 10", _timed(lambda: daemon.tick("bench_hub_sensor"))
        job, run = Job.load(home, recipe), daemon.repository.get_job("bench_shard")
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}

        def shard_s(config: str) -> float:
            return _timed(lambda: run.execute_in_process(quiet, instance, partition_key=f"{config}/train/00000"))

        def status_s() -> float:
            return command("status", "--home", home.root).wall_s

        shard_s("AWarm")
        first_s = shard_s("AFirst")
        _pretend_done(job, instance)
        yield "4,050 shards, status, with nothing remembered: seconds", "< 1", status_s()
        yield "4,050 shards, the last one: time, against the first", "about 1", shard_s("ZLast") / first_s
        _pretend_work_near(job, job.shards[len(job.shards) // 2])
        yield "4,050 shards, status, after work in a ninth of them: seconds", "< 1", status_s()
        _pretend_published(job)
        yield "4,050 shards, a tick with all done: seconds", "< 10", _timed(lambda: daemon.tick("bench_hub_sensor"))
    yield "4,050 shards, status, with nothing new: seconds", "< 1", status_s()
    yield "--help: seconds", "< 1", command("--help").wall_s
    if shutil.which("chromium"):
        with server.serving(home.root) as ui, chromium() as browser, open_tab(browser, "about:blank") as tab:

            def load() -> None:
                tab.page.goto(f"{ui.url}/assets/bench/validation_mask?view=partitions")
                tab.page.get_by_text(re.compile(r"Materialized \(4,?05\d\)")).wait_for(timeout=60_000)

            load()  # The server is still starting.
            yield "4,050 shards, the asset's page with every status: seconds", "usable", _timed(load)


def _timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _pretend_done(job: Job, instance: dg.DagsterInstance) -> None:
    model = {stage: vars(step.receipt()) for stage, step in shard_steps(job, job.shards[0]).items()}
    for shard in job.shards[2:-1]:
        for stage, step in shard_steps(job, shard).items():
            receipt = {name: value for name, value in model[stage].items() if name != "reused"}
            step.file("receipt.json").parent.mkdir(parents=True, exist_ok=True)
            step.file("receipt.json").write_bytes(document_bytes(receipt | {"fingerprint": step.fingerprint}))
            step.file("outputs.json").write_bytes(document_bytes({"files": {}}))
        done = dg.AssetMaterialization(["bench", "validation_mask"], partition=shard.key)
        instance.report_runless_asset_event(done)


def _pretend_work_near(job: Job, shard: Shard) -> None:
    shard_steps(job, shard)["manifest"].file("receipt.json").parent.touch()


def _pretend_published(job: Job) -> None:
    states = states_of(plan(job, check_files=False))
    steps = plan_catalog(job).step, publish_step(job, job.recipe.exports[0], states)
    shares = {job.recipe.name: catalog_share(job, states)}
    for step in steps:
        step.record(Outcome({"shards_missing": 0}, {}, {"splits": [], "shares": shares, "train_with": []}), 0)
