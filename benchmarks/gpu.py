"""Full validation by NVDEC, against PyAV on every core of the same machine."""

from pathlib import Path

from benchmarks import data
from benchmarks.measure import Figures, command
from molmo_assets.compute.limits import usable_workers
from molmo_assets.core.errors import UsageError
from molmo_assets.video.choice import choose_decoder

_HOUSES_PER_CORE = 10  # Enough that starting CUDA in each worker, which is counted, does not decide the result.


def gpu(house: Path, work: Path, _: Path) -> Figures:
    try:
        choose_decoder("nvdec")
    except UsageError as why:
        print(f"The GPU is left out. {why}")
        return
    cores = usable_workers()
    folder = data.copies(house, work / "houses", _HOUSES_PER_CORE * cores)

    def wall_s(decoder: str) -> float:
        flags = ["--video-check", "full", "--dry-run", "--num-workers", cores]
        return command("validate", folder, *flags, "--decoder", decoder).wall_s

    ours_s = wall_s("nvdec")
    yield "validate full, NVDEC: episodes a second", "", _HOUSES_PER_CORE * cores * data.EPISODES_PER_HOUSE / ours_s
    yield f"validate full: NVDEC against {cores} CPU cores", ">= 3", wall_s("pyav") / ours_s
