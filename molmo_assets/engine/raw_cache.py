"""Which recipe holds which raw files. Only files that none holds are removed, and never from a user's folder."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.filesize import decimal

from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.core.stopping import sleep
from molmo_assets.engine.job import Job
from molmo_assets.engine.raw_store import RawStore, stores_of
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home
from molmo_assets.recipe.registry import registered_recipes
from molmo_assets.sources.download_log import remove_files
from molmo_assets.sources.packages import Package

_Hold = dict[str, int]
"""Bytes by package name."""
_Claims = dict[str, _Hold]
"""By shard key."""

_POLL_S = 0.2


def claim_on(job: Job, shard: Shard, packages: Iterable[Package]) -> _Hold:
    """Their bytes on disk. Until a package has been read, the manifest's figure for all its cameras must do."""
    download_log, cameras, claim = job.download_log(shard), _cameras(job, shard.key), {}
    for package in packages:
        contents = download_log.contents(package) or {}
        sizes = (size for path, size in contents.items() if download_log.is_wanted(path, cameras))
        claim[package.name] = sum(sizes) or package.inflated_size
    return claim


def held_after(job: Job, key: str, claim: _Hold) -> int:
    """A hold only grows until it is released, since the files of earlier settings are still there."""
    return sum((_read(job, key) | claim).values())


def hold(job: Job, wanted: Wanted, margin: int = 0) -> int | None:
    """Claims the packages, and up to `margin` bytes more, and makes room for them. The caller has their shards' locks.

    Returns the room beyond their claim, which is below 0 if only leaving cameras out can make them fit.
    """
    job.pins.release()
    claims = _claims(job, wanted)
    if margin := max(0, min(margin, (job.recipe.disk_budget or 0) - _bytes_of(claims))):
        claim = next(filter(None, claims.values()))
        claim[next(iter(claim))] += margin
    while True:
        with _budget_lock(job):
            is_ready, spare = _make_room(job, claims)
            if is_ready:
                _record(job, claims)
                return None if spare is None else spare + margin
        sleep(_POLL_S)


def settle(job: Job, wanted: Wanted) -> None:
    """Corrects the claim on packages that have arrived. They stay, even if downloads together took too much."""
    claims = _claims(job, wanted)
    with _budget_lock(job):
        if budget := job.recipe.disk_budget:
            _require_a_fit(job, claims, budget)
            if not job.recipe.keep_raw:
                _evict_others(job, claims, budget)
        _record(job, claims)


def release(job: Job, key: str) -> None:
    """Ends the recipe's hold on a shard, whose lock the caller has."""
    job.pins.release()
    _evict(job, key)


def release_idle(job: Job, keys: Iterable[str]) -> None:
    """Passes over shards that any run is working on."""
    for key in keys:
        with suppress(Timeout), _work_lock(job, key).acquire(blocking=False), job.lock(key).acquire(blocking=False):
            _evict(job, key)


def held_shards(job: Job) -> list[str]:
    return shards_held_by(job.store, job.recipe.name)


def shards_held_by(store: RawStore, recipe: str) -> list[str]:
    folder = store.state / "holds" / recipe
    return sorted(path.relative_to(folder).as_posix().removesuffix(".json") for path in folder.glob("*/*/[!.]*.json"))


def held_bytes(job: Job, leave_out: Collection[str] = ()) -> int:
    return sum(sum(_read(job, key).values()) for key in held_shards(job) if key not in leave_out)


def _claims(job: Job, wanted: Wanted) -> _Claims:
    return {shard.key: claim_on(job, shard, packages) for shard, packages in wanted.items()}


def _bytes_of(claims: _Claims) -> int:
    return sum(sum(claim.values()) for claim in claims.values())


def _own_bytes(job: Job, claims: _Claims) -> int:
    return sum(held_after(job, key, claim) for key, claim in claims.items())


def _record(job: Job, claims: _Claims) -> None:
    for key, claim in claims.items():
        if claim:
            write_document(_file(job, key), {"packages": _read(job, key) | claim, "cameras": _cameras(job, key)})
        if job.recipe.disk_budget:
            job.pins.add(_work_lock(job, key))


def _make_room(job: Job, claims: _Claims) -> tuple[bool, int | None]:
    if (budget := job.recipe.disk_budget) is None:
        return True, None
    _require_a_fit(job, claims, budget)
    others = held_bytes(job, leave_out=claims) if job.recipe.keep_raw else _evict_others(job, claims, budget)
    if not job.recipe.keep_raw and _own_bytes(job, claims) + others > budget:
        for key in claims:  # A run that waits holds nothing, so two can never wait for each other.
            _evict(job, key)
    spare = budget - _own_bytes(job, claims) - others
    return job.recipe.keep_raw or spare >= 0 or not others, spare


def _require_a_fit(job: Job, claims: _Claims, budget: int) -> None:
    is_sure = job.fetched_cameras is None  # Else the claims may count cameras that will be left out.
    if job.recipe.keep_raw:
        is_too_much = _own_bytes(job, claims) + held_bytes(job, leave_out=claims) > budget
        if is_too_much and (is_sure or held_bytes(job) >= budget):
            raise FatalError(
                f"{job.recipe.label}: the raw files would pass disk_budget, {decimal(budget)}. "
                "Raise it, or set `keep_raw: false`, which removes them once they are exported, and those of "
                "this recipe's earlier settings too."
            )
    elif is_sure and (needed := _bytes_of(claims)) > budget:
        raise MolmoAssetsError(
            f"{job.recipe.label}: {', '.join(claims)} needs about {decimal(needed)} at once, but disk_budget is "
            f"{decimal(budget)}. Raise it to the size of the largest shard, which `molmo-assets plan` shows."
        )


def _evict_others(job: Job, claims: _Claims, budget: int) -> int:
    """Idle shards, until the claims fit. Returns what others still hold.

    Decide by that figure alone: a shard that is done lets go without the budget's lock, so a second look may differ.
    """
    room = budget - _own_bytes(job, claims)
    others = {key: sum(_read(job, key).values()) for key in held_shards(job) if key not in claims}
    total = sum(others.values())
    for key in reversed(others):
        if total > room:
            release_idle(job, [key])
            total -= others[key] - sum(_read(job, key).values())
    return total


def _evict(job: Job, key: str) -> None:
    evict(job.store, job.recipe.name, key)


def evict(store: RawStore, recipe: str, key: str) -> None:
    """The caller has the shard's lock."""
    remove_files(held_only_by(store, recipe, key))
    (store.state / "holds" / recipe / f"{key}.json").unlink(missing_ok=True)


def held_only_by(store: RawStore, recipe: str, key: str) -> list[Path]:
    own = store.state / "holds" / recipe / f"{key}.json"
    if not (names := set((read_document(own) or {"packages": {}})["packages"])):
        return []
    files = (other / f"{key}.json" for other in (store.state / "holds").glob("*/"))
    # A record that cannot be read may hold anything.
    anything: dict[str, Any] = {"packages": names, "cameras": None}
    others = [read_document(file) or anything for file in files if file != own and file.exists()]
    sources, log = _source_folders(store.home), store.download_log(key, "")

    def is_spared(package: str, file: Path) -> bool:
        is_held = any(package in each["packages"] and log.is_wanted(file.name, each["cameras"]) for each in others)
        return is_held or any(file.resolve().is_relative_to(folder) for folder in sources)

    return [file for package, file in log.files_of(names) if not is_spared(package, file)]


def _source_folders(home: Home) -> set[Path]:
    """A recipe may name `raw/`, or a part of it, as its folder."""
    named = {recipe.source.folder for recipe in registered_recipes(home).recipes if recipe.source.folder}
    return named | {store.raw for store in stores_of(home) if store.revision is None}


def _cameras(job: Job, key: str) -> list[str] | None:
    held = (read_document(_file(job, key)) or {"cameras": []})["cameras"]
    return None if held is None or job.fetched_cameras is None else sorted({*held, *job.fetched_cameras})


def _budget_lock(job: Job) -> FileLock:
    return job.home.lock(f"recipes/{job.recipe.name}/budget")


def _work_lock(job: Job, key: str) -> FileLock:
    return job.home.lock(f"recipes/{job.recipe.name}/working/{key}")


def _file(job: Job, key: str) -> Path:
    return job.store.state / "holds" / job.recipe.name / f"{key}.json"


def _read(job: Job, key: str) -> _Hold:
    return dict((read_document(_file(job, key)) or {"packages": {}})["packages"])
