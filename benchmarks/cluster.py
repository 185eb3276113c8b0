"""Ray on one machine, against the local executor: the same validation and conversion, start-up aside."""

import json
import sys
import time
from pathlib import Path

from benchmarks import data
from benchmarks.measure import Figures
from molmo_assets.compute.cluster import Cluster, Request
from molmo_assets.compute.executor import Executor
from molmo_assets.compute.limits import usable_workers
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.compute.ray import RayExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.io.home import Home
from molmo_assets.pipeline.convert import convert_folder
from molmo_assets.recipe.settings import Export
from tests.support.cluster import loopback_cluster, run_confined

_HOUSES_PER_WORKER = 2


def cluster(house: Path, work: Path, _: Path) -> Figures:
    status, output = run_confined("-m", "benchmarks.cluster", house.absolute(), work.absolute())
    if status:
        sys.exit(output)
    seconds = json.loads((work / "seconds.json").read_text())
    yield "validate and convert: time on Ray, against the local executor", "<= 1.15", seconds["ray"] / seconds["local"]
    yield "an empty task on Ray: ms", "", seconds["empty task"] * 1000


def _measure(house: Path, work: Path) -> dict[str, float]:
    count = usable_workers()
    source = data.copies(house, work / "houses", _HOUSES_PER_WORKER * count)
    export = Export.model_validate("cosmos")

    def seconds_of(executor: Executor, out: str) -> float:
        began = time.perf_counter()
        convert_folder(source, work / out, export, "full", executor, Progress())
        return time.perf_counter() - began

    with LocalExecutor(count) as local:
        seconds_of(local, "warm-local")
        # Before and after, to even out a drift, and never beside the cluster's own processes.
        local_s = seconds_of(local, "before")
        with loopback_cluster(num_cpus=count) as running:
            on_ray = RayExecutor(Cluster(running.address, Home(work / "home")), Request())
            seconds_of(on_ray, "warm-ray")
            ray_s = seconds_of(on_ray, "first") + seconds_of(on_ray, "second")
            began = time.perf_counter()
            tasks = len(list(on_ray.map(abs, range(500))))
            empty_s = (time.perf_counter() - began) / tasks
        local_s += seconds_of(local, "after")
    return {"local": local_s, "ray": ray_s, "empty task": empty_s}


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    (folder / "seconds.json").write_text(json.dumps(_measure(Path(sys.argv[1]), folder)))
