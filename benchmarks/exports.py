"""Each export, and the whole job, against the methods that users chain today."""

import shutil
from pathlib import Path

from benchmarks import data
from benchmarks.data import EPISODES_PER_HOUSE as EACH
from benchmarks.hub import serving
from benchmarks.measure import Figures, call, command
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import RIGS
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import RELEASE

CAMERAS = RIGS["franka"].cameras
THREE_FORMATS = [{"format": "webdataset", "buffer": "40s20"}, "cosmos", "radym"]
_HOUSES_IN_A_MINUTE = 8


def exports(house: Path, work: Path, _: Path) -> Figures:
    def ours_s(houses: int, *flags: object) -> float:
        shutil.rmtree(work / "out", ignore_errors=True)
        folder = data.copies(house, work / f"houses-{houses}", houses)
        return command("convert", folder, work / "out", "--format", *flags, "--num-workers", 1).cpu_s / (houses * EACH)

    windows_s = call("benchmarks.baselines:windows_with_pil", house, CAMERAS, work / "usual.tar").cpu_s / EACH
    yield "webdataset 40s20: against decord and PIL", "", windows_s / ours_s(3, "webdataset", "--buffer", "40s20")
    least_s = call("benchmarks.least:decode_to_jpeg", house).cpu_s / EACH
    yield "decoding and one JPEG a frame alone, against decord and PIL", "", windows_s / least_s
    clips_s = call("benchmarks.baselines:decode_and_encode", house, CAMERAS, work / "usual.mp4").cpu_s / EACH
    for name in ("cosmos", "radym"):
        yield f"{name}, copied: against decoding and encoding", ">= 30", clips_s / ours_s(20, name)
    yield from _whole_job(house, work, converting_s=windows_s + 2 * clips_s)


def _whole_job(house: Path, work: Path, converting_s: float) -> Figures:
    pack_repo(data.copies(house, work / "job", _HOUSES_IN_A_MINUTE), work / "repo", packages_per_shard=80)
    recipe, episodes = data.write_recipe(work, exports=THREE_FORMATS), _HOUSES_IN_A_MINUTE * EACH
    usual_s = converting_s + call("benchmarks.baselines:official_verdicts", next(house.glob("*.h5"))).cpu_s / EACH
    with serving(work / "repo") as hub:
        usual_s += (
            call("benchmarks.baselines:serial_download", hub.endpoint, RELEASE, FRANKA, work / "u").cpu_s / episodes
        )
        ours = command("run", recipe, "--home", work / "home")
        shutil.rmtree(work / "home")
        bare = call(f"{__name__}:without_dagster", recipe, work / "home")
    yield "the usual methods, chained: CPU-seconds an episode", "", usual_s
    yield "the whole job: CPU-seconds an episode", "", ours.cpu_s / episodes
    yield "the whole job: against those", ">= 10", usual_s / (ours.cpu_s / episodes)
    yield "the bare stages on that shard: seconds", "", bare.wall_s
    yield "run: time, against the bare stages", "<= 1.25", ours.wall_s / bare.wall_s


def without_dagster(recipe: Path, home: Path) -> None:
    with LocalExecutor() as executor:
        report = DirectRunner(Home(home), read_recipe(recipe), Hub(RELEASE, token=None), executor, Progress()).all()
        assert not report.failures, report.failures
