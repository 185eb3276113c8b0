"""Which decoder a name means on this machine. Importing this loads no video library."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from molmo_assets.core.errors import UsageError, suggest

GPU_DECODERS = ("nvdec", "decord-gpu")
_TRIAL_TIMEOUT_S = 90
_NEEDS = {
    "pyav": ("av", "Install molmo-assets again."),
    "decord": ("decord", "It has wheels for x86-64 only. Use pyav."),
    "nvdec": ("PyNvVideoCodec", "In the checkout, run: pip install '.[gpu]'"),
    "decord-gpu": ("decord", "Build decord from source with -DUSE_CUDA=ON, or use nvdec or pyav."),
}
"""For each decoder, its library and what to do without it."""
REMEDIES = {
    "nvdec": "Check `nvidia-smi`, and give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility,video. Or use pyav.",
    "decord-gpu": _NEEDS["decord-gpu"][1],
}
"""For a library that is installed, but fails its trial."""


@dataclass(frozen=True)
class Choice:
    name: str
    """Never `auto`."""
    why: str


@dataclass(frozen=True)
class Availability:
    name: str
    usable: bool
    detail: str
    remedy: str = ""


def choose_decoder(name: str) -> Choice:
    if name == "auto":
        return Choice("pyav", "Decoder: pyav, which is what auto means.")  # NVDEC has not run on real hardware.
    if name not in _NEEDS:
        raise UsageError(f"There is no decoder '{name}'. {suggest(name, ['auto', *_NEEDS])}")
    if not (found := _availability(name)).usable:
        raise refusal(name, found.detail, found.remedy)
    return Choice(name, f"Decoder: {name}, as asked.")


def available_decoders() -> list[Availability]:
    return [_availability(name) for name in _NEEDS]


def refusal(name: str, detail: str, remedy: str) -> UsageError:
    return UsageError(f"The decoder {name} cannot be used: {detail} {remedy}")


def require_library(name: str) -> None:
    if missing := _missing(name):
        raise refusal(name, missing.detail, missing.remedy)


def _missing(name: str) -> Availability | None:
    library, remedy = _NEEDS[name]
    return None if find_spec(library) else Availability(name, False, f"{library} is not installed.", remedy)


@cache
def _availability(name: str) -> Availability:
    if missing := _missing(name):
        return missing
    if name not in GPU_DECODERS:
        return Availability(name, True, f"{_NEEDS[name][0]} is installed.")
    passed, detail = _trial_in_child(name)
    return Availability(name, passed, detail, "" if passed else REMEDIES[name])


def _trial_in_child(name: str) -> tuple[bool, str]:
    """A driver can crash, hang or print. And a process that has started CUDA holds GPU memory, and cannot fork."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "molmo_assets.video.gpu.self_test", name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False, f"a trial of {name} did not end in {_TRIAL_TIMEOUT_S} s."
    for line in done.stdout.decode(errors="replace").splitlines():
        verdict, _, detail = line.partition(": ")
        if verdict == "trial failed" or (verdict == "trial passed" and done.returncode == 0):
            return verdict == "trial passed", detail
    return False, f"a trial of {name} crashed (exit status {done.returncode})."
