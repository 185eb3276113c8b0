"""Looks at what this machine and the home's recipes need, and says how to mend what is missing."""

import os
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from molmo_assets.compute.cluster import check_cluster, request_for
from molmo_assets.compute.executor import TaskFailure
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.compute.ray import decoder_on_cluster
from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.io.files import is_writable_folder, nearest_existing
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import TOKEN_VARIABLE, Hub, find_token
from molmo_assets.io.hub.retries import RetryPolicy
from molmo_assets.recipe.registry import current_recipes
from molmo_assets.recipe.settings import Recipe
from molmo_assets.sources.base import source_class
from molmo_assets.video.choice import GPU_DECODERS, Availability, available_decoders

State = Literal["ok", "warning", "broken"]
"""`warning` is for what does not work, but is not needed either."""

_LEAST_FREE_BYTES = 100 * 10**6
_AMPLE_FREE_BYTES = 10 * 10**9
_BRIEFLY = RetryPolicy(tries=1, longest_wait_s=2, stall_s=10)


@dataclass(frozen=True)
class Diagnosis:
    check: str
    subject: str
    state: State
    detail: str
    remedy: str | None = None


def examine(home: Home, served_here: Collection[str] = ()) -> Iterator[Diagnosis]:
    """`served_here` are the repos that need no hub."""
    registered = current_recipes(home)
    local = [recipe for recipe in registered.recipes if recipe.compute.executor == "local"]
    of_repos = [recipe for recipe in registered.recipes if recipe.source.repo not in (None, *served_here)]
    for problem in registered.problems:
        yield Diagnosis("recipe", "", "broken", problem, "Correct the file, or remove it.")
    needed = {"pyav", *(recipe.compute.decoder for recipe in local)}
    with LocalExecutor() as executor:
        yield from (_decoder(each, executor, is_needed=each.name in needed) for each in available_decoders())
        yield _gpu(is_needed=not needed.isdisjoint(GPU_DECODERS))
        yield _local_executor(executor)
    yield from _clusters(home, [recipe for recipe in registered.recipes if recipe not in local])
    yield from _token_and_hub(home, of_repos)
    yield _disk(home.root)


def _lacking(is_needed: bool) -> State:
    return "broken" if is_needed else "warning"


def _from_error(check: str, subject: str, state: State, error: MolmoAssetsError) -> Diagnosis:
    """Our errors give the cause in their first sentence, and then the remedy."""
    cause, stop, remedy = str(error).partition(". ")
    return Diagnosis(check, subject, state, cause + stop.strip(), remedy or "Mend that, and run this again.")


def _gpu(*, is_needed: bool) -> Diagnosis:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        cards = []
    if cards:
        return Diagnosis("gpu", "", "ok", "; ".join(cards))
    remedy = "For nvdec or fast latents, install NVIDIA's driver, and give any container the GPU."
    return Diagnosis("gpu", "", _lacking(is_needed), "nvidia-smi is missing, or lists no GPU.", remedy)


def _decoder(found: Availability, executor: LocalExecutor, *, is_needed: bool) -> Diagnosis:
    if not found.usable:
        return Diagnosis("decoder", found.name, _lacking(is_needed), found.detail, found.remedy)
    if found.name in GPU_DECODERS:  # Their trial has decoded already.
        return Diagnosis("decoder", found.name, "ok", found.detail)
    try:
        (result,) = executor.map(_decode_a_clip, [found.name], timeout_s=60)
    except MolmoAssetsError as error:
        return _from_error("decoder", found.name, _lacking(is_needed), error)
    if isinstance(result, TaskFailure):
        detail = f"It crashes on a clip that is known to be sound ({result.cause})."
        return Diagnosis("decoder", found.name, _lacking(is_needed), detail, "Install molmo-assets again.")
    return Diagnosis("decoder", found.name, "ok", f"{found.detail} It decodes a clip to the right pictures.")


def _decode_a_clip(decoder: str) -> None:
    """In a worker, since a library that is broken may not even be imported safely."""
    try:
        from molmo_assets.validation.self_test import require_working_decoder
    except ImportError as error:
        raise FatalError(f"A library cannot be loaded ({error}). Install molmo-assets again.") from None
    require_working_decoder(decoder)


def _local_executor(executor: LocalExecutor) -> Diagnosis:
    (result,) = executor.map(abs, [-1], timeout_s=60)
    if isinstance(result, TaskFailure):
        detail = f"A worker cannot start ({result.cause})."
        return Diagnosis(
            "executor", "local", "broken", detail, "Check the free memory, and install molmo-assets again."
        )
    return Diagnosis("executor", "local", "ok", f"The usable cores and memory allow {executor.workers} at once.")


def _clusters(home: Home, recipes: Sequence[Recipe]) -> Iterator[Diagnosis]:
    if not recipes and not find_spec("ray"):
        remedy = "For more than one machine, run `pip install 'molmo-assets[ray]'`."
        yield Diagnosis("executor", "ray", "warning", "Ray is not installed.", remedy)
    for recipe in recipes:
        try:
            nodes, request = check_cluster(home, recipe), request_for(recipe, "convert")
            decoder = decoder_on_cluster(home, recipe)
        except MolmoAssetsError as error:
            yield _from_error("executor", recipe.name, "broken", error)
        else:
            slots = sum(node.slots(request) for node in nodes)
            detail = f"Ray at {recipe.compute.address} runs {slots} at once, with {request} each. {decoder}"
            yield Diagnosis("executor", recipe.name, "ok", detail)


def _token_and_hub(home: Home, recipes: Sequence[Recipe]) -> Iterator[Diagnosis]:
    token, lacking = None, _lacking(bool(recipes))
    try:
        token = find_token()
    except MolmoAssetsError as error:
        yield _from_error("token", "", lacking, error)
    else:
        origin = TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE, "").strip() else "the saved login"
        remedy = f"For private repos and a higher rate limit, set {TOKEN_VARIABLE} or run `hf auth login`."
        absent = Diagnosis("token", "", "warning", "There is none. Public repos need none.", remedy)
        yield Diagnosis("token", "", "ok", f"Found in {origin}.") if token else absent
    wanted = {
        (repo, each.source.revision, each.source.local_dir, job.commit if (job := Job.find(home, each)) else None)
        for each in recipes
        if (repo := each.source.repo)
    }
    asked = sorted(wanted, key=str) or [(str(source_class().usual_repo), "main", None, None)]
    yield from dict.fromkeys(_hub(home, token, lacking, *each) for each in asked)


def _hub(
    home: Home,
    token: str | None,
    lacking: State,
    repo: str,
    revision: str,
    local_dir: Path | None,
    last_known: str | None,
) -> Diagnosis:
    try:
        hub = Hub(repo, token=token, retry_policy=_BRIEFLY)
        hub.look_in(local_dir, home.state / "checksums")
        commit = hub.commit(revision, last_known)
    except MolmoAssetsError as error:
        return _from_error("hub", repo, lacking, error)
    if remark := hub.offline_remark(commit):
        return Diagnosis("hub", repo, "warning", remark, str(hub.why_offline).partition(". ")[2])
    return Diagnosis("hub", repo, "ok", f"{revision} is at {commit[:10]}.")


def _disk(root: Path) -> Diagnosis:
    existing = nearest_existing(root)
    if not is_writable_folder(existing):
        remedy = "Check its permissions, or choose another --home."
        return Diagnosis("disk", "", "broken", f"{existing} is not a folder that you may write to.", remedy)
    free = shutil.disk_usage(existing).free
    detail = f"{decimal(free)} free for {root}."
    if free >= _AMPLE_FREE_BYTES:
        return Diagnosis("disk", "", "ok", detail)
    remedy = "One shard takes over 2 GB, and so can each export of it. Free some space, or choose another --home."
    return Diagnosis("disk", "", _lacking(free < _LEAST_FREE_BYTES), detail, remedy)
