"""`manifest` and `downloaded`: a shard's packages, and their files on disk."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow.compute as pc

from molmo_assets.catalog.tables import read_table
from molmo_assets.errors import MolmoAssetsError
from molmo_assets.files import read_document, write_document
from molmo_assets.progress import Progress
from molmo_assets.source.download import ShardDownload, download, require_free_disk
from molmo_assets.source.hub import Hub, HubFile
from molmo_assets.source.layout import BatchFile, Package, is_batch_file, natural_order, shard_path
from molmo_assets.source.ledger import Ledger, is_wanted
from molmo_assets.source.manifest import in_parts, packages_of, shard_is_absent
from molmo_assets.source.ranges import RemoteFile
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import shard_steps
from molmo_assets.stages.receipts import Outcome, Receipt, Stamp, Step, by_size
from molmo_assets.stages.running import run_stage

_ERRORS_SHOWN = 5


def list_packages(job: Job, shard: Shard) -> Receipt:
    def work(step: Step) -> Outcome:
        rows = read_table(job.manifest_file(shard))
        rows = in_parts(rows.filter(pc.field("shard_id") == shard.id), job.recipe.source.parts)
        packages = packages_of(rows, shard.config, shard.split)
        write_document(step.file("packages.json"), {"packages": packages})
        counts = {
            "packages": len(packages),
            "bytes": sum(package.size for package in packages),
            "inflated_bytes": sum(package.inflated_size for package in packages),
        }
        return Outcome(counts, by_size(step.file("packages.json")), {"parts": sorted({p.part for p in packages})})

    return run_stage(job, shard, "manifest", work)


def listed_packages(job: Job, shard: Shard) -> list[Package]:
    listing = read_document(shard_steps(job, shard)["manifest"].file("packages.json"))
    if listing is None:
        raise MolmoAssetsError(f"The package list of {shard.key} is gone. Materialize its manifest again.")
    return [Package(**fields) for fields in listing["packages"]]


def download_shard(job: Job, shard: Shard, hub: Hub | None, progress: Progress) -> Receipt:
    """`hub` is None for a folder source, which is read in place."""

    def work(_: Step) -> Outcome:
        packages = listed_packages(job, shard)
        if hub is None:
            return Outcome({"packages": len(packages), "bytes": shard.bytes, "bytes_fetched": 0}, {})
        ledger = job.store.ledger(shard.key, shard.content)
        fetch = _fetch_what_is_missing(job, shard, packages, ledger, hub, progress)
        outputs: dict[Path, Stamp] = by_size(*map(ledger.receipt, packages))
        files = size = 0
        for package in packages:
            for path, shipped_size in (ledger.contents(package) or {}).items():
                if is_wanted(path, job.fetched_cameras):
                    file = ledger.root / package.folder / path
                    outputs[file] = _stamp_of(file, shipped_size)
                    files, size = files + 1, size + shipped_size
        counts = {"packages": len(packages), "files": files, "bytes": size}
        return Outcome(
            counts | {"packages_fetched": len(fetch.fetched), "bytes_fetched": fetch.remote.bytes_read},
            outputs,
        )

    return run_stage(job, shard, "downloaded", work)


def _stamp_of(file: Path, shipped_size: int) -> Stamp:
    if file.suffix == ".mp4":
        return Stamp(size=shipped_size)
    # An h5 file will gain masks and stats, so only a cut shows in its size.
    return Stamp(least_size=min(shipped_size, file.stat().st_size) if is_batch_file(file.name) else 0)


def _fetch_what_is_missing(
    job: Job, shard: Shard, packages: list[Package], ledger: Ledger, hub: Hub, progress: Progress
) -> ShardDownload:
    path = shard_path(shard.config, shard.split, shard.id)
    if not shard.content:
        raise shard_is_absent(path)
    remote = RemoteFile(hub, job.commit or "", HubFile(path, shard.size, shard.content))
    is_replacing = bool(ledger.earlier_uploads())
    if is_replacing and job.store.revision != job.recipe.source.revision:
        raise MolmoAssetsError(
            f"{job.store.raw} now holds another revision of {shard.key}. "
            f"Materialize {job.recipe.name}/hub_snapshot, which gives this revision a folder of its own."
        )
    missing = ledger.missing(packages, job.fetched_cameras)
    require_free_disk(ledger.root, missing, job.fetched_cameras)
    fetch = ShardDownload(remote, ledger, missing, job.fetched_cameras)
    progress.begin("download", sum(package.size for package in missing), "bytes")
    download([fetch], progress)
    if fetch.errors:
        more = len(fetch.errors) - _ERRORS_SHOWN
        raise MolmoAssetsError("\n".join(sorted(fetch.errors)[:_ERRORS_SHOWN] + [f"And {more} more."] * (more > 0)))
    if is_replacing:
        ledger.retire_departed(packages_of(read_table(job.manifest_file(shard)), shard.config, shard.split), shard.id)
    return fetch


@dataclass(frozen=True)
class HeldFile:
    package: Package
    file: BatchFile


def batch_files(job: Job, shard: Shard) -> list[HeldFile]:
    """The shard's h5 files, once it is downloaded."""
    ledger, held = job.store.ledger(shard.key, shard.content), []
    for package in listed_packages(job, shard):
        if job.is_folder:
            paths = list((job.store.raw / package.path).iterdir())
        else:
            paths = [ledger.root / package.folder / PurePosixPath(name) for name in ledger.contents(package) or ()]
        for path in sorted(paths, key=lambda path: natural_order(str(path))):
            if is_batch_file(path.name):
                below = None if job.is_folder else path.parent.relative_to(ledger.root / package.folder)
                house = below.as_posix() if below else path.parent.name
                held.append(HeldFile(package, BatchFile(path, shard.config, shard.split, package.part, house)))
    return held
