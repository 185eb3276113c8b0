"""`downloaded`: the files of a shard's chosen packages, on disk."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from filelock import Timeout

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.core.keys import Recording
from molmo_assets.core.progress import Progress
from molmo_assets.core.stopping import raise_if_stopped
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Stamp, Step, by_content
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.checksums import crc_of
from molmo_assets.io.hub.client import Hub, OutOfReach
from molmo_assets.pipeline.fetching.listing import chosen_packages
from molmo_assets.pipeline.flight import HandingOver
from molmo_assets.pipeline.planning import plan_shard, shard_steps
from molmo_assets.pipeline.running import run_stage
from molmo_assets.sources.manifests import packages_of, read_manifest
from molmo_assets.sources.packages import Package
from molmo_assets.sources.repos import ByteBudget, Download, Remote, ShardAddress

_ERRORS_SHOWN = 5
_CACHE_BYTES = 512 << 20


@dataclass
class Context:
    """Where a job's packages come from, and who works on them. Each shard's link is resolved once."""

    job: Job
    hub: Hub | None
    """None for a folder source, which is read in place."""
    executor: Executor
    progress: Progress
    _remotes: dict[Shard, Remote] = field(default_factory=dict)

    def remote(self, shard: Shard) -> Remote:
        job = self.job
        if shard not in self._remotes:
            assert self.hub
            if job.is_provisional and not shard.content:
                raise OutOfReach(
                    f"{shard.key} was not on this machine when the snapshot was taken. Fetch it with `hf download`, or "
                    f"wait for the hub. Then materialize {job.recipe.name}/hub_snapshot, or use `molmo-assets run`."
                )
            self._remotes.setdefault(shard, job.source.repo.open(address_of(job, self.hub, shard)))
        return self._remotes[shard]

    def failure(self, errors: Sequence[str]) -> MolmoAssetsError:
        """Trying the pinned commit again cannot help, if the hub has since mended the fault."""
        job, error = self.job, failure_of(errors)
        with suppress(MolmoAssetsError):
            if self.hub and self.hub.commit(job.recipe.source.revision, job.commit) != job.commit:
                return MolmoAssetsError(
                    f"{error}\nThe hub has a newer commit, which may mend this. Materialize "
                    f"{job.recipe.name}/hub_snapshot first, or use `molmo-assets run`."
                )
        return error

    @property
    def bytes_read(self) -> int:
        return sum(remote.bytes_read for remote in self._remotes.values())


def address_of(job: Job, hub: Hub, shard: Shard) -> ShardAddress:
    assert job.commit
    hub.look_in(job.recipe.source.local_dir, job.home.state / "checksums")
    place = shard.config, shard.split, shard.id, shard.size, shard.content, job.paths.manifest_file(shard)
    cache_bytes = min(_CACHE_BYTES, (job.recipe.disk_budget or 10 * _CACHE_BYTES) // 10)
    return ShardAddress(hub, job.commit, *place, job.state / "cache", cache_bytes)


def download_shard(context: Context, shard: Shard) -> Receipt:
    job = context.job
    if not job.is_folder and (receipt := _claim_what_is_there(job, shard)):
        return receipt

    def work(_: Step) -> Outcome:
        packages, before = chosen_packages(job, shard), context.bytes_read
        if job.is_folder:
            size = sum(package.size for package in packages)
            return Outcome({"packages": len(packages), "bytes": size, "bytes_fetched": 0}, {})
        (fetch,) = fetch_packages(context, {shard: packages})
        if fetch.errors:
            raise context.failure(fetch.errors)
        shutil.rmtree(job.paths.prefixes() / shard.key, ignore_errors=True)
        outcome = _on_disk(job, shard, packages)
        outcome.counts |= {"packages_fetched": len(fetch.fetched), "bytes_fetched": context.bytes_read - before}
        return outcome

    return run_stage(job, shard, "downloaded", work)


def _on_disk(job: Job, shard: Shard, packages: Sequence[Package]) -> Outcome:
    download_log = job.download_log(shard)
    outputs: dict[Path, Stamp] = by_content(*map(download_log.receipt, packages))
    files = size = 0
    for package in packages:
        crcs = download_log.crcs(package)
        for path, shipped_size in (download_log.contents(package) or {}).items():
            if download_log.is_wanted(path, job.fetched_cameras):
                file = download_log.root / package.folder / path
                is_data = download_log.is_episode_data(path)
                outputs[file] = Stamp(None, file.stat().st_mtime_ns, crcs[path]) if is_data else Stamp()
                files, size = files + 1, size + shipped_size
    return Outcome({"packages": len(packages), "files": files, "bytes": size}, outputs)


def fetch_once_more(context: Context, shard: Shard, packages: Sequence[Package]) -> list[Package]:
    """For packages that look damaged, since they may have been altered on the way. Returns those that now differ.

    No package is fetched again twice. The caller has the shard's lock.
    """
    job, download_log = context.job, context.job.download_log(shard)
    if job.is_folder:
        return []
    before = {each: download_log.crcs(each) for each in packages if not download_log.second_fetch_mark(each).exists()}
    if not before:
        return []
    context.remote(shard).doubt()
    for package in before:
        download_log.second_fetch_mark(package).touch()
        download_log.receipt(package).unlink(missing_ok=True)
    (fetch,) = fetch_packages(context, {shard: list(before)})
    if fetch.errors:
        raise context.failure(fetch.errors)
    step = shard_steps(job, shard)["downloaded"]
    if receipt := step.receipt():
        with suppress(FileNotFoundError):  # During a selection, its other packages may have been evicted.
            outputs = _on_disk(job, shard, chosen_packages(job, shard)).outputs
            step.record(Outcome(receipt.counts, outputs), receipt.seconds)
    return [package for package, crcs in before.items() if download_log.crcs(package) != crcs]


def _claim_what_is_there(job: Job, shard: Shard) -> Receipt | None:
    """The receipt, if there is nothing to fetch: the files are there, or they were evicted and nothing needs them."""
    with explaining_os_errors(job.home.root), job.lock(shard.key):
        planned = plan_shard(job, shard)
        if "downloaded" not in planned.done or "manifest" not in planned.done:
            return None
        if not (step := planned.steps["downloaded"]).is_intact():
            return planned.done["downloaded"]
        if job.recipe.keep_raw or planned.pending:
            raw_cache.hold(job, {shard: chosen_packages(job, shard)})
        return planned.done["downloaded"] if step.is_intact() else None


def failure_of(errors: Sequence[str]) -> MolmoAssetsError:
    shown = sorted(errors)[:_ERRORS_SHOWN]
    if more := len(errors) - len(shown):
        shown.append(f"And {more} more.")
    return MolmoAssetsError("\n".join(shown))


def keep_prefix(job: Job, shard: Shard, package: Package, prefix: Path) -> None:
    """Its CRC goes into its name, since the package may have no checksum that would show later damage."""
    (folder := job.paths.prefixes() / shard.key).mkdir(parents=True, exist_ok=True)
    shutil.move(prefix, folder / f"{_prefix_stem(job, shard, package)}.{crc_of(prefix)}")


def _sound_prefixes(job: Job, shard: Shard, packages: Sequence[Package]) -> dict[Package, Path]:
    kept = {file.stem: file for file in (job.paths.prefixes() / shard.key).glob("*")}
    files = ((package, kept.get(_prefix_stem(job, shard, package))) for package in packages)
    return {package: file for package, file in files if file and file.suffix == f".{crc_of(file)}"}


def _prefix_stem(job: Job, shard: Shard, package: Package) -> str:
    return f"{shard.content[:24]}-{job.download_log(shard).receipt(package).stem}"


def fetch_packages(context: Context, wanted: Wanted) -> list[Download[Any]]:
    """Whatever is missing of them. The caller has the shards' locks, and looks at each result's `errors`."""
    job, margin = context.job, 0
    fetches = _fetch_within_budget(context, wanted, margin)
    # A manifest only estimates sizes. What outgrows its room waits for more, until it has had the whole budget.
    while (room := fetches[0].room if fetches else None) and room.asked > room.bytes and not job.recipe.keep_raw:
        if max(room.bytes, margin) >= (job.recipe.disk_budget or 0):
            break
        margin = max(2 * margin, room.asked)
        earlier, fetches = fetches, _fetch_within_budget(context, wanted, margin)
        for before, fetch in zip(earlier, fetches, strict=True):
            fetch.fetched += [package for package in before.fetched if package not in fetch.packages]
    if not any(fetch.errors for fetch in fetches):
        raw_cache.settle(job, wanted)
    return fetches


def _fetch_within_budget(context: Context, wanted: Wanted, margin: int) -> list[Download[Any]]:
    job, spare = context.job, raw_cache.hold(context.job, wanted, margin)
    fetches = [_what_is_missing(context, shard, packages) for shard, packages in wanted.items()]
    if spare is not None:
        claims = (raw_cache.claim_on(job, shard, fetch.packages) for shard, fetch in zip(wanted, fetches, strict=True))
        room = ByteBudget(max(0, spare + sum(sum(claim.values()) for claim in claims)))
        fetches = [replace(fetch, room=room) for fetch in fetches]
    missing = [package for fetch in fetches for package in fetch.packages]
    job.source.repo.require_free_disk(job.store.raw, missing, job.fetched_cameras)
    context.progress.begin("download", total := sum(package.size for package in missing), "bytes")
    with download_slot(job) if missing else nullcontext():
        cluster = context.executor if job.recipe.compute.executor == "ray" else None
        job.source.repo.download(fetches, HandingOver(context.progress, total, job.recipe), cluster)
    for shard, fetch in zip(wanted, fetches, strict=True):
        for package in fetch.prefixes.keys() & fetch.fetched:
            fetch.prefixes[package].unlink(missing_ok=True)
        if not fetch.errors and fetch.download_log.earlier_uploads():
            listed = packages_of(read_manifest(job.paths.manifest_file(shard)), shard.config, shard.split)
            fetch.download_log.retire_departed(listed, shard.id)
    return fetches


@contextmanager
def download_slot(job: Job) -> Iterator[None]:
    """Caps how many runs of a home download at once, however they were started."""
    slots = [job.home.lock(f"downloads/{number}") for number in range(job.recipe.compute.downloads)]
    for slot in cycle(slots):
        raise_if_stopped()
        with suppress(Timeout):
            slot.acquire(timeout=0.2 if slot is slots[-1] else 0)
            break
    try:
        yield
    finally:
        slot.release()


def _what_is_missing(context: Context, shard: Shard, packages: Sequence[Package]) -> Download[Any]:
    job, download_log = context.job, context.job.download_log(shard, strict=True)
    if download_log.earlier_uploads() and job.store.revision != job.recipe.source.revision:
        raise MolmoAssetsError(
            f"{job.store.raw} now holds another revision of {shard.key}. "
            f"Materialize {job.recipe.name}/hub_snapshot, which gives this revision a folder of its own."
        )
    missing = download_log.missing(packages, job.fetched_cameras)
    prefixes = _sound_prefixes(job, shard, missing)
    return Download(context.remote(shard), download_log, missing, job.fetched_cameras, prefixes)


def recordings_of(job: Job, shard: Shard, package: Package) -> list[Recording]:
    """Of a package that is on disk; from the hub, in their stored order."""
    if job.is_folder:
        return job.source.recordings(package)
    download_log, repo = job.download_log(shard), job.source.repo
    names = filter(download_log.is_recording, download_log.contents(package) or ())
    return [repo.recording(job.store.raw / package.folder, package, name) for name in names]
