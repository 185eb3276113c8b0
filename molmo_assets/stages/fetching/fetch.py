"""`downloaded`: the files of a shard's chosen packages, on disk."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path, PurePosixPath

from filelock import Timeout

from molmo_assets.catalog.tables import read_table
from molmo_assets.compute.executor import Executor
from molmo_assets.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.progress import Progress
from molmo_assets.source.download import Room, ShardDownload, download, require_free_disk
from molmo_assets.source.file_names import escaped, is_escaped
from molmo_assets.source.hub import Hub, HubFile
from molmo_assets.source.layout import BatchFile, Package, is_batch_file, is_episode_data, natural_order, shard_path
from molmo_assets.source.ledger import is_wanted
from molmo_assets.source.manifest import packages_of, shard_is_absent
from molmo_assets.source.radym.layout import ClipFile
from molmo_assets.source.ranges import RemoteFile
from molmo_assets.stages import holds
from molmo_assets.stages.fetching.listing import chosen_packages
from molmo_assets.stages.fetching.spreading import download_on
from molmo_assets.stages.job import Job, Shard, Wanted
from molmo_assets.stages.plan import plan_shard
from molmo_assets.stages.receipts import Outcome, Receipt, Stamp, Step, by_content
from molmo_assets.stages.running import run_stage

_ERRORS_SHOWN = 5


@dataclass
class Supply:
    """Where a job's packages come from, and who works on them. Each shard's link is resolved once."""

    job: Job
    hub: Hub | None
    """None for a folder source, which is read in place."""
    executor: Executor
    progress: Progress
    _remotes: dict[Shard, RemoteFile] = field(default_factory=dict)

    def remote(self, shard: Shard) -> RemoteFile:
        path = shard_path(shard.config, shard.split, shard.id)
        if not shard.content or self.hub is None:
            raise shard_is_absent(path)
        file = HubFile(path, shard.size, shard.content)
        return self._remotes.setdefault(shard, RemoteFile(self.hub, self.job.commit or "", file))

    @property
    def bytes_read(self) -> int:
        return sum(remote.bytes_read for remote in self._remotes.values())


def download_shard(supply: Supply, shard: Shard) -> Receipt:
    job = supply.job
    if not job.is_folder and (receipt := _claim_what_is_there(job, shard)):
        return receipt

    def work(_: Step) -> Outcome:
        packages, before = chosen_packages(job, shard), supply.bytes_read
        if job.is_folder:
            size = sum(package.size for package in packages)
            return Outcome({"packages": len(packages), "bytes": size, "bytes_fetched": 0}, {})
        (fetch,), ledger = fetch_packages(supply, {shard: packages}), job.ledger(shard)
        if fetch.errors:
            raise failure_of(fetch.errors)
        shutil.rmtree(job.heads() / shard.key, ignore_errors=True)
        outputs: dict[Path, Stamp] = by_content(*map(ledger.receipt, packages))
        files = size = 0
        for package in packages:
            crcs = ledger.crcs(package)
            for path, shipped_size in (ledger.contents(package) or {}).items():
                if is_wanted(path, job.fetched_cameras):
                    file = ledger.root / package.folder / path
                    outputs[file] = (
                        Stamp(None, file.stat().st_mtime_ns, crcs[path]) if is_episode_data(file.name) else Stamp()
                    )
                    files, size = files + 1, size + shipped_size
        counts = {"packages": len(packages), "files": files, "bytes": size}
        traffic = {"packages_fetched": len(fetch.fetched), "bytes_fetched": supply.bytes_read - before}
        return Outcome(counts | traffic, outputs)

    return run_stage(job, shard, "downloaded", work)


def _claim_what_is_there(job: Job, shard: Shard) -> Receipt | None:
    """The receipt, if there is nothing to fetch: the files are there, or they were evicted and nothing needs them."""
    with explaining_os_errors(job.home.root), job.lock(shard.key):
        planned = plan_shard(job, shard)
        if "downloaded" not in planned.done or "manifest" not in planned.done:
            return None
        if not (step := planned.steps["downloaded"]).is_intact():
            return planned.done["downloaded"]
        if job.recipe.keep_raw or planned.pending:
            holds.hold(job, {shard: chosen_packages(job, shard)})
        return planned.done["downloaded"] if step.is_intact() else None


def failure_of(errors: Sequence[str]) -> MolmoAssetsError:
    shown = sorted(errors)[:_ERRORS_SHOWN]
    if more := len(errors) - len(shown):
        shown.append(f"And {more} more.")
    return MolmoAssetsError("\n".join(shown))


def head_file(job: Job, shard: Shard, package: Package) -> Path:
    return job.heads() / shard.key / f"{shard.content[:24]}-{job.ledger(shard).receipt(package).stem}"


def fetch_packages(supply: Supply, wanted: Wanted) -> list[ShardDownload]:
    """Whatever is missing of them. The caller has the shards' locks, and looks at each result's `errors`."""
    job, spare = supply.job, holds.hold(supply.job, wanted)
    fetches = [_what_is_missing(supply, shard, packages) for shard, packages in wanted.items()]
    if spare is not None:
        claims = (holds.claim_on(job, shard, fetch.packages) for shard, fetch in zip(wanted, fetches, strict=True))
        room = Room(max(0, spare + sum(sum(claim.values()) for claim in claims)))
        fetches = [replace(fetch, room=room) for fetch in fetches]
    missing = [package for fetch in fetches for package in fetch.packages]
    require_free_disk(job.store.raw, missing, job.fetched_cameras)
    supply.progress.begin("download", sum(package.size for package in missing), "bytes")
    with download_slot(job) if missing else nullcontext():
        if job.recipe.compute.executor == "ray":
            for fetch in fetches:
                download_on(supply.executor, fetch, supply.progress)
        else:
            download(fetches, supply.progress)
    for shard, fetch in zip(wanted, fetches, strict=True):
        for package in fetch.fetched:
            head_file(job, shard, package).unlink(missing_ok=True)
        if not fetch.errors and fetch.ledger.earlier_uploads():
            listed = packages_of(read_table(job.manifest_file(shard)), shard.config, shard.split)
            fetch.ledger.retire_departed(listed, shard.id)
    if not any(fetch.errors for fetch in fetches):
        holds.hold(job, wanted)  # Now with their true sizes.
    return fetches


@contextmanager
def download_slot(job: Job) -> Iterator[None]:
    """Caps how many runs of a home download at once, however they were started."""
    slots = [job.home.lock(f"downloads/{number}") for number in range(job.recipe.compute.downloads)]
    for slot in cycle(slots):
        with suppress(Timeout):
            slot.acquire(timeout=0.2 if slot is slots[-1] else 0)
            break
    try:
        yield
    finally:
        slot.release()


def _what_is_missing(supply: Supply, shard: Shard, packages: Sequence[Package]) -> ShardDownload:
    job, ledger = supply.job, supply.job.ledger(shard, strict=True)
    if ledger.earlier_uploads() and job.store.revision != job.recipe.source.revision:
        raise MolmoAssetsError(
            f"{job.store.raw} now holds another revision of {shard.key}. "
            f"Materialize {job.recipe.name}/hub_snapshot, which gives this revision a folder of its own."
        )
    missing = ledger.missing(packages, job.fetched_cameras)
    heads = {package: file for package in missing if (file := head_file(job, shard, package)).exists()}
    return ShardDownload(supply.remote(shard), ledger, missing, job.fetched_cameras, heads)


def batch_files(job: Job, shard: Shard, package: Package) -> list[BatchFile]:
    """The h5 files of a package that has been downloaded, in tar order."""
    if job.recipe.source.format == "radym":
        return [ClipFile.at(job.store.raw, package.path)]
    if job.is_folder:
        house = job.store.raw / package.path
        # A house whose name had to be escaped cannot be listed, and counts as one unreadable file.
        found = ["trajectories*.h5"] if is_escaped(house) else [escaped(path.name) for path in house.iterdir()]
        held = sorted(filter(is_batch_file, found), key=natural_order)
        return [BatchFile(house / name, shard.config, shard.split, package.part, house.name) for name in held]
    names = job.ledger(shard).contents(package) or ()
    return [
        unpacked_file(job.store.raw / package.folder, package, n) for n in names if is_batch_file(PurePosixPath(n).name)
    ]


def unpacked_file(folder: Path, package: Package, member: str) -> BatchFile:
    house = PurePosixPath(member).parent.as_posix()
    return BatchFile(folder / member, package.config, package.split, package.part, house)
