"""Learns a package's episodes from its recordings alone, and keeps that for every recipe."""

import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import orjson

from molmo_assets.catalog.package_table import PackageRows, PackageTable, Row
from molmo_assets.catalog.tables import SCOUTED, episode_rows
from molmo_assets.compute.executor import TaskFailure
from molmo_assets.core.digests import sha256_of
from molmo_assets.core.errors import FatalError, MolmoAssetsError, Reason, explaining_os_errors
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.core.stopping import Stop, raise_if_stopped, stop_waiting_on
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.checksums import crc_of
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.fetching.fetch import Context, download_slot, keep_prefix, recordings_of
from molmo_assets.pipeline.selecting.columns import ShardColumns
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.saved import SavedCatalog
from molmo_assets.sources.packages import Package, PackageFault
from molmo_assets.sources.repos import Prefix
from molmo_assets.sources.verdicts import lost_file, scout_files
from molmo_assets.validation.verdicts import ScoutedFile

PACKAGES_AT_ONCE = 32
PACKAGES_LOCKED = 128
"""The line is idle between two calls of `scout_packages`, so they are large. Each shard's lock is an open file."""
_CONNECTIONS = 16
"""Each waits for a link and two answers for a few MB, so it takes more of them than a download's to fill the line."""
_SCRATCH_BYTES = 4 << 30
_MOST_DAMAGED_READS = 3
_DOUBTS_FOLLOWED = 2
"""In each shard, so many packages that look unusual are read to their end, to learn its order."""


def disproves_scouting(job: Job, shard: Shard, packages: Iterable[Package]) -> bool:
    """Whether downloading these has shown recordings that scouting missed or got altered. It is then done again."""
    if job.is_folder:
        return False
    notes, download_log = PackageTable(job.paths.scouted_file(shard), SCOUTED).notes, job.download_log(shard)
    for package in packages:
        if not (note := notes.get(package.name)):
            continue
        held = {name: crc for name, crc in download_log.crcs(package).items() if download_log.is_recording(name)}
        if any(held.get(name, crc) != crc for name, crc in note.get("crcs", {}).items()):
            write_document(job.paths.disproved_mark(shard), {})
            for file in (*job.paths.column_files(shard), job.paths.scouted_file(shard)):
                file.unlink(missing_ok=True)
            return True
        if not note["whole"] and len(held) > len(note["files"]):
            write_document(job.paths.full_scan_mark(shard), {})
            return True
    return False


def scout_packages(
    context: Context, wanted: Wanted, episode_filter: EpisodeFilter, *, keeps_heads: bool = True
) -> dict[Shard, list[str]]:
    """Scouts those that have not been. The caller has the shards' locks. Returns the errors, by shard."""
    job, scout = context.job, _Scout(context, episode_filter, wanted)
    if not keeps_heads:
        scout.room_for_prefixes = 0
    saved = SavedCatalog(job)
    for shard, packages in wanted.items() if job.recipe.source.catalog else ():
        if scout.due(shard, packages) and saved.adopt(shard):
            scout.known[shard] = PackageTable(job.paths.scouted_file(shard), SCOUTED)
    scratch_bytes = min(_SCRATCH_BYTES, (job.recipe.disk_budget or 2 * _SCRATCH_BYTES) // 4)
    while due := [(shard, package) for shard, packages in wanted.items() for package in scout.due(shard, packages)]:
        context.progress.begin("scout", len(due), "packages")
        scout.visit(due, scratch_bytes)
    return {shard: list(dict.fromkeys(errors.values())) for shard, errors in scout.errors.items() if errors}


@dataclass(frozen=True)
class _Visit:
    shard: Shard
    package: Package
    prefix: Prefix
    files: list[Recording]


class _Scout:
    def __init__(self, context: Context, episode_filter: EpisodeFilter, shards: Iterable[Shard]) -> None:
        self.context, self.job, self.episode_filter = context, context.job, episode_filter
        self.known = {shard: PackageTable(self.job.paths.scouted_file(shard), SCOUTED) for shard in shards}
        self.errors: dict[Shard, dict[Package, str]] = defaultdict(dict)
        self.unreachable: dict[Shard, str] = {}
        budget = self.job.recipe.disk_budget
        kept = (file.stat().st_size for file in self.job.paths.prefixes().glob("*/*/*/*") if file.is_file())
        self.room_for_prefixes = None if budget is None else budget // 10 - sum(kept)

    def due(self, shard: Shard, packages: Sequence[Package]) -> list[Package]:
        notes, packages = self.known[shard].notes, [each for each in packages if each not in self.errors[shard]]
        followed = sum(note["followed"] for note in notes.values())
        doubted = (each for each in packages if notes[each.name]["doubtful"])
        due = self.episode_filter.unscouted(shard, self.known[shard], packages)
        return due or list(islice(doubted, max(0, _DOUBTS_FOLLOWED - followed)))

    def visit(self, package_refs: Sequence[tuple[Shard, Package]], scratch_bytes: int) -> None:
        """Packages arrive while the workers read earlier ones. The smallest go last, so that little is left to read."""
        waiting = deque(sorted(package_refs, key=lambda package_ref: -package_ref[1].size))
        begun: dict[Future[_Visit | None], tuple[Shard, Package]] = {}

        def has_room_for(package: Package) -> bool:
            size = package.inflated_size + sum(each.inflated_size for _, each in begun.values())
            return not begun or (len(begun) < _CONNECTIONS + PACKAGES_AT_ONCE and size <= scratch_bytes)

        stop = Stop()
        pool = ThreadPoolExecutor(_CONNECTIONS, "scout", stop_waiting_on, (stop,))
        try:
            with download_slot(self.job):
                while waiting or begun:
                    raise_if_stopped()
                    while waiting and has_room_for(waiting[0][1]):
                        package_ref = waiting.popleft()
                        begun[pool.submit(self._read, *package_ref)] = package_ref
                    done = wait(begun, return_when=FIRST_COMPLETED).done
                    arrived = [future for future in begun if future in done][:_CONNECTIONS]
                    self._learn([visit for future in arrived if (visit := future.result())])
                    for future in arrived:
                        shutil.rmtree(self._folder(*begun.pop(future)), ignore_errors=True)
                    self.context.progress.advance(len(arrived))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for shard in {shard for shard, _ in package_refs}:
                shutil.rmtree(self._scratch(shard), ignore_errors=True)

    def _learn(self, visits: Sequence[_Visit]) -> None:
        results = self._scouted([file for visit in visits for file in visit.files])
        found: dict[Shard, dict[str, PackageRows]] = defaultdict(dict)
        sound: dict[Shard, dict[Package, list[EpisodeRef]]] = defaultdict(dict)
        kept = []
        for first in visits:
            if confirmed := self._confirmed(first, [next(results) for _ in first.files]):
                visit, scouted = confirmed
                found[visit.shard][visit.package.name] = self._finding(visit, scouted)
                kept.append(visit)
                sound[visit.shard][visit.package] = [
                    replace(verdict.key, path=each.verdicts.file.path)
                    for each in scouted
                    for verdict in each.verdicts.episodes
                    if verdict.valid
                ]
        for shard, each in found.items():
            ShardColumns(self.job, shard).compute(sound[shard], self.context.executor)
            self._record(shard, each, [visit for visit in kept if visit.shard == shard])

    def _scouted(self, files: Sequence[Recording]) -> Iterator[ScoutedFile | TaskFailure]:
        return scout_files(self.job.source, files, self.context.executor)

    def _confirmed(
        self, visit: _Visit, results: list[ScoutedFile | TaskFailure]
    ) -> tuple[_Visit, list[ScoutedFile]] | None:
        """A head ends before its frame's checksum, so damage is believed only once the same bytes have come twice."""
        seen = []
        while self._is_unchecked(visit) and any(map(_looks_damaged, results)):
            if (digests := [sha256_of(file.path) for file in visit.files]) in seen:
                break
            seen.append(digests)
            self.context.remote(visit.shard).doubt()
            if len(seen) == _MOST_DAMAGED_READS:
                cause = "arrives damaged in another way each time; check any proxy"
                fault = PackageFault(self.job.source.repo.label(visit.package), cause, is_damage=True)
                self.errors[visit.shard][visit.package] = str(fault)
                return None
            if (again := self._read(visit.shard, visit.package)) is None:
                return None
            visit, results = again, list(self._scouted(again.files))
        return visit, list(map(_survived, visit.files, results))

    def _is_unchecked(self, visit: _Visit) -> bool:
        return (self._folder(visit.shard, visit.package) / Prefix.HEAD).exists()

    def _is_doubted(self, shard: Shard, package: Package) -> bool:
        note = self.known[shard].notes.get(package.name)
        return bool(note and (note["doubtful"] or note["followed"]))

    def _scratch(self, shard: Shard) -> Path:
        return self.job.paths.scouted_file(shard).with_name(".reading")

    def _folder(self, shard: Shard, package: Package) -> Path:
        return self._scratch(shard) / self.job.download_log(shard).receipt(package).stem

    def _read(self, shard: Shard, package: Package) -> _Visit | None:
        job, folder = self.job, self._folder(shard, package)
        try:
            if job.is_folder or not job.download_log(shard, strict=True).missing([package], cameras=()):
                files = recordings_of(job, shard, package)
                return _Visit(shard, package, Prefix([file.label for file in files], is_whole=True), files)
            if shard in self.unreachable:
                raise MolmoAssetsError(self.unreachable[shard])
            is_doubted = self._is_doubted(shard, package) or job.paths.full_scan_mark(shard).exists()
            keep_bytes = package.size if self.room_for_prefixes is None else max(0, self.room_for_prefixes)
            with explaining_os_errors(folder):
                prefix = job.source.repo.read_prefix(
                    self.context.remote(shard), package, folder, to_the_end=is_doubted, keep_bytes=keep_bytes
                )
            files = [job.source.repo.recording(folder / Prefix.RECORDINGS, package, name) for name in prefix.files]
            return _Visit(shard, package, prefix, files)
        except FatalError:
            raise
        except MolmoAssetsError as error:
            self.errors[shard][package] = str(error)
            if not isinstance(error, PackageFault):  # Its other packages would take as long to fail.
                self.unreachable[shard] = str(error)
            return None

    def _finding(self, visit: _Visit, files: Sequence[ScoutedFile]) -> PackageRows:
        job, package, prefix = self.job, visit.package, visit.prefix
        place = {"shard_id": visit.shard.id, "source": job.store.origin, "package": package.path}
        rows: list[Row] = []
        ordinals, is_counting = count(), True
        for each in files:
            file, is_counting = each.verdicts.file, is_counting and each.counted is not None
            fetched = package.folder / file.house / file.path.name
            path = file.path.relative_to(job.store.raw) if job.is_folder else fetched
            for number, row in enumerate(episode_rows(each.verdicts, h5=str(path), **place)):
                seen = each.sightings[row["traj"]]
                row["sightings"] = None if seen is None else orjson.dumps(seen).decode()
                row["ordinal"] = next(ordinals) if is_counting and each.counted and each.counted[number] else None
                rows.append(row | {"downloaded": job.is_folder, "valid": None if row["valid"] else False})
        note: dict[str, object] = {
            "files": prefix.files,
            "whole": prefix.is_whole,
            "doubtful": prefix.is_doubtful,
            "followed": self._is_doubted(visit.shard, package),
            "unreadable": [each.verdicts.error for each in files if each.verdicts.error],
        }
        if prefix.bytes_read:
            note["read"] = prefix.bytes_read
        if self._is_unchecked(visit):
            note["crcs"] = {name: crc_of(file.path) for name, file in zip(prefix.files, visit.files, strict=True)}
        return PackageRows(rows, note)

    def _record(self, shard: Shard, found: dict[str, PackageRows], visits: Sequence[_Visit]) -> None:
        if not all(visit.prefix.is_in_order for visit in visits):
            write_document(self.job.paths.full_scan_mark(shard), {})
        self.known[shard].add(found)
        if self.room_for_prefixes == 0:
            return
        needed = self.episode_filter.candidates(shard, self.known[shard], (each.package for each in visits)).by_package
        for package in (visit.package for visit in visits if visit.package.name in needed):
            prefix = self._folder(shard, package) / Prefix.HEAD
            if prefix.exists() and (self.room_for_prefixes is None or prefix.stat().st_size <= self.room_for_prefixes):
                if self.room_for_prefixes is not None:
                    self.room_for_prefixes -= prefix.stat().st_size
                keep_prefix(self.job, shard, package, prefix)


def _looks_damaged(result: ScoutedFile | TaskFailure) -> bool:
    """Altered bytes can give any rejection."""
    return isinstance(result, ScoutedFile) and (
        bool(result.verdicts.error)
        or any(each.reason not in (None, Reason.SHIPPED_MASK) for each in result.verdicts.episodes)
    )


def _survived(file: Recording, result: ScoutedFile | TaskFailure) -> ScoutedFile:
    if isinstance(result, TaskFailure):
        result = ScoutedFile(lost_file(file, result))
    if result.verdicts.is_machine_fault:
        raise MolmoAssetsError(f"{result.verdicts.error} Run again.")
    return result
