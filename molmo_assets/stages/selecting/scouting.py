"""Learns a package's episodes from its h5 files alone, and keeps that for every recipe."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path, PurePosixPath

import orjson

from molmo_assets.catalog.findings import Finding, Findings, Row
from molmo_assets.catalog.tables import SCOUTED, episode_rows
from molmo_assets.compute.executor import Lost
from molmo_assets.digests import sha256_of
from molmo_assets.documents import write_document
from molmo_assets.errors import FatalError, MolmoAssetsError, Reason, explaining_os_errors
from molmo_assets.quality.scouting import ScoutedFile, scout_file
from molmo_assets.source.download import CONNECTIONS
from molmo_assets.source.heads import Head, read_head
from molmo_assets.source.layout import BatchFile, Package, is_batch_file
from molmo_assets.source.packages import BadPackage
from molmo_assets.source.retries import stop_waiting_on
from molmo_assets.stages.fetching.fetch import Supply, batch_files, download_slot, head_file, unpacked_file
from molmo_assets.stages.fetching.listing import in_batches
from molmo_assets.stages.job import Job, Shard, Wanted
from molmo_assets.stages.selecting.choosing import Chooser
from molmo_assets.stages.validating.judging import EPISODE_TIMEOUT_S, lost_file, require_a_sound_worker

PACKAGES_AT_ONCE = 32
_SCRATCH_BYTES = 4 << 30
_MOST_DAMAGED_READS = 3
_DOUBTS_FOLLOWED = 2
"""In each shard, so many packages that look unusual are read to their end, to learn its order."""


def finds_more_on_disk(job: Job, shard: Shard, packages: Iterable[Package]) -> bool:
    """Whether downloading these has shown h5 files that scouting missed. The shard is then distrusted."""
    if job.is_folder:
        return False
    notes, ledger = Findings(job.scouted_file(shard), SCOUTED).notes, job.ledger(shard)
    for package in packages:
        held = [name for name in ledger.contents(package) or () if is_batch_file(PurePosixPath(name).name)]
        if (note := notes.get(package.name)) and not note["whole"] and len(held) > len(note["files"]):
            write_document(job.disorder_mark(shard), {})
            return True
    return False


def scout_packages(supply: Supply, wanted: Wanted, chooser: Chooser) -> dict[Shard, list[str]]:
    """Scouts those that have not been. The caller has the shards' locks. Returns the errors, by shard."""
    job, scout = supply.job, _Scout(supply, chooser, wanted)
    scratch_bytes = min(_SCRATCH_BYTES, (job.recipe.disk_budget or 2 * _SCRATCH_BYTES) // 4)
    while due := [(shard, package) for shard, packages in wanted.items() for package in scout.due(shard, packages)]:
        supply.progress.begin("scout", len(due), "packages")
        for batch in in_batches(due, PACKAGES_AT_ONCE, scratch_bytes):
            scout.visit([(shard, package) for shard, packages in batch.items() for package in packages])
    return {shard: list(dict.fromkeys(errors.values())) for shard, errors in scout.errors.items() if errors}


@dataclass(frozen=True)
class _Visit:
    shard: Shard
    package: Package
    head: Head
    files: list[BatchFile]


class _Scout:
    def __init__(self, supply: Supply, chooser: Chooser, shards: Iterable[Shard]) -> None:
        self.supply, self.job, self.chooser = supply, supply.job, chooser
        self.findings = {shard: Findings(self.job.scouted_file(shard), SCOUTED) for shard in shards}
        self.errors: dict[Shard, dict[Package, str]] = defaultdict(dict)
        self.unreachable: dict[Shard, str] = {}
        budget = self.job.recipe.disk_budget
        kept = (file.stat().st_size for file in self.job.heads().glob("*/*/*/*") if file.is_file())
        self.room_for_heads = None if budget is None else budget // 10 - sum(kept)

    def due(self, shard: Shard, packages: Sequence[Package]) -> list[Package]:
        notes, packages = self.findings[shard].notes, [each for each in packages if each not in self.errors[shard]]
        followed = sum(note["followed"] for note in notes.values())
        doubted = (each for each in packages if notes[each.name]["doubtful"])
        due = self.chooser.unscouted(shard, self.findings[shard], packages)
        return due or list(islice(doubted, max(0, _DOUBTS_FOLLOWED - followed)))

    def visit(self, parcels: Sequence[tuple[Shard, Package]]) -> None:
        stop = threading.Event()
        pool = ThreadPoolExecutor(CONNECTIONS, "scout", stop_waiting_on, (stop,))
        try:
            with download_slot(self.job):
                visits = [visit for visit in pool.map(self._read_counted, parcels) if visit]
            results = self._scouted([file for visit in visits for file in visit.files])
            found: dict[Shard, dict[str, Finding]] = defaultdict(dict)
            kept = []
            for first in visits:
                if confirmed := self._confirmed(first, [next(results) for _ in first.files]):
                    visit, scouted = confirmed
                    found[visit.shard][visit.package.name] = self._finding(visit, scouted)
                    kept.append(visit)
            for shard, each in found.items():
                self._record(shard, each, [visit for visit in kept if visit.shard == shard])
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for shard, _ in parcels:
                shutil.rmtree(self._scratch(shard), ignore_errors=True)

    def _scouted(self, files: Sequence[BatchFile]) -> Iterator[ScoutedFile | Lost]:
        for result in self.supply.executor.map(scout_file, files, timeout_s=10 * EPISODE_TIMEOUT_S):
            if isinstance(result, Lost):
                require_a_sound_worker(self.supply.executor)
            yield result

    def _confirmed(self, visit: _Visit, results: list[ScoutedFile | Lost]) -> tuple[_Visit, list[ScoutedFile]] | None:
        """A head ends before its frame's checksum, so damage is believed only once the same bytes have come twice."""
        is_from_hub, seen = (self._folder(visit.shard, visit.package) / "head").exists(), []
        while is_from_hub and any(map(_looks_damaged, results)):
            if (digests := [sha256_of(file.path) for file in visit.files]) in seen:
                break
            seen.append(digests)
            if len(seen) == _MOST_DAMAGED_READS:
                cause = "arrives damaged in another way each time; check any proxy"
                self.errors[visit.shard][visit.package] = str(BadPackage(visit.package, cause, is_damage=True))
                return None
            if (again := self._read(visit.shard, visit.package)) is None:
                return None
            visit, results = again, list(self._scouted(again.files))
        return visit, list(map(_survived, visit.files, results))

    def _is_doubted(self, shard: Shard, package: Package) -> bool:
        note = self.findings[shard].notes.get(package.name)
        return bool(note and (note["doubtful"] or note["followed"]))

    def _scratch(self, shard: Shard) -> Path:
        return self.job.scouted_file(shard).with_name(".reading")

    def _folder(self, shard: Shard, package: Package) -> Path:
        return self._scratch(shard) / self.job.ledger(shard).receipt(package).stem

    def _read_counted(self, parcel: tuple[Shard, Package]) -> _Visit | None:
        visit = self._read(*parcel)
        self.supply.progress.advance()
        return visit

    def _read(self, shard: Shard, package: Package) -> _Visit | None:
        job, folder = self.job, self._folder(shard, package)
        try:
            if job.is_folder or not job.ledger(shard, strict=True).missing([package], cameras=()):
                files = batch_files(job, shard, package)
                return _Visit(shard, package, Head([file.label for file in files], is_whole=True), files)
            if shard in self.unreachable:
                raise MolmoAssetsError(self.unreachable[shard])
            is_doubted = self._is_doubted(shard, package) or job.disorder_mark(shard).exists()
            keep_bytes = package.size if self.room_for_heads is None else max(0, self.room_for_heads)
            with explaining_os_errors(folder):
                head = read_head(
                    self.supply.remote(shard), package, folder, to_the_end=is_doubted, keep_bytes=keep_bytes
                )
            return _Visit(shard, package, head, [unpacked_file(folder / "h5", package, name) for name in head.files])
        except FatalError:
            raise
        except MolmoAssetsError as error:
            self.errors[shard][package] = str(error)
            if not isinstance(error, BadPackage):  # Its other packages would take as long to fail.
                self.unreachable[shard] = str(error)
            return None

    def _finding(self, visit: _Visit, files: Sequence[ScoutedFile]) -> Finding:
        job, package, head = self.job, visit.package, visit.head
        place = {"shard_id": visit.shard.id, "source": job.store.origin, "package": package.path}
        rows: list[Row] = []
        ordinals, is_counting = count(), True
        for each in files:
            file, is_counting = each.verdicts.file, is_counting and each.counted is not None
            h5 = file.path.relative_to(job.store.raw) if job.is_folder else package.folder / file.house / file.path.name
            for number, row in enumerate(episode_rows(each.verdicts, h5=str(h5), **place)):
                seen = each.sightings[row["traj"]]
                row["sightings"] = None if seen is None else orjson.dumps(seen).decode()
                row["ordinal"] = next(ordinals) if is_counting and each.counted and each.counted[number] else None
                rows.append(row | {"downloaded": job.is_folder, "valid": None if row["valid"] else False})
        note = {
            "files": head.files,
            "whole": head.is_whole,
            "doubtful": head.is_doubtful,
            "followed": self._is_doubted(visit.shard, package),
            "unreadable": [each.verdicts.error for each in files if each.verdicts.error],
        }
        return Finding(rows, note)

    def _record(self, shard: Shard, found: dict[str, Finding], visits: Sequence[_Visit]) -> None:
        if not all(visit.head.is_in_order for visit in visits):
            write_document(self.job.disorder_mark(shard), {})
        self.findings[shard].add(found)
        needed = self.chooser.candidates(shard, self.findings[shard]).by_package
        for package in (visit.package for visit in visits if visit.package.name in needed):
            head, target = self._folder(shard, package) / "head", head_file(self.job, shard, package)
            if head.exists() and (self.room_for_heads is None or head.stat().st_size <= self.room_for_heads):
                if self.room_for_heads is not None:
                    self.room_for_heads -= head.stat().st_size
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(head, target)


def _looks_damaged(result: ScoutedFile | Lost) -> bool:
    signs = Reason.H5_UNREADABLE, Reason.READER_ERROR
    return isinstance(result, ScoutedFile) and (
        bool(result.verdicts.error) or any(each.reason in signs for each in result.verdicts.episodes)
    )


def _survived(file: BatchFile, result: ScoutedFile | Lost) -> ScoutedFile:
    if isinstance(result, Lost):
        result = ScoutedFile(lost_file(file, result))
    if result.verdicts.is_machine_fault:
        raise MolmoAssetsError(f"{result.verdicts.error} Run again.")
    return result
