"""A quota takes a few episodes from each of many shards. Their small packs are copied into files that they share.

The files are a function of the pieces alone, as in a fresh home. When a shard changes, the others' samples are copied
out of the file that they shared with it, and none is converted again.
"""

import posixpath
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.digests import Checksum, fingerprint
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Stamp, by_content
from molmo_assets.formats.base import Part
from molmo_assets.formats.registry import load_format
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.exporting.listed_files import listed_files
from molmo_assets.pipeline.exporting.owned_files import note_owned, place_of
from molmo_assets.pipeline.exporting.results import result_file, results_of
from molmo_assets.pipeline.exporting.tasks import Repacking, Staged, repack_parts
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.settings import Export


@dataclass(frozen=True)
class _Piece:
    """A shard's pack of fewer than `samples_per_file` samples, and where those lie now."""

    shard: ShardPlan
    group: str
    number: int
    """Among the packs of its shard and group."""
    samples: int
    facts: dict[str, Any]
    stem: str
    files: dict[str, Checksum]
    first: int
    of: int
    """The position of its first sample in those files, and how many they hold in all."""


def gather_files(job: Job, export: Export, shards: Sequence[ShardPlan], executor: Executor, progress: Progress) -> bool:
    """Returns whether receipts have changed. The caller has the publishing lock."""
    if not load_format(export).shares_files:
        return False
    # A list that gives an order takes its episodes from the shards by turns.
    picks = (job.picks or {}).values()
    stage, gathers = export.shards_asset, bool(picks) and not any(each.get("runs") for each in picks)
    ready = [each for each in shards if stage in each.done and (gathers or each.done[stage].notes.get("gathered"))]
    has_changed = False
    for split in job.export_splits(*(each.shard for each in ready)):
        most = export.samples_per_file if gathers else 0
        bundles = (bundle for kind in _pieces_by_kind(export, split, ready) for bundle in _bundles(kind, most))
        if due := [bundle for bundle in bundles if not _is_packed(bundle)]:
            _Gathering(job, export, split).pack(due, executor, progress)
            has_changed = True
    return has_changed


def cuts(sizes: Sequence[int], ranks: Sequence[str], most: int) -> Iterator[range]:
    """Runs of neighbours that add up to `most` or less, and to half of that or more where the sizes allow.

    A run that is too long is cut before the neighbour of the lowest rank. So a new neighbour moves few cuts, where
    filling each run to the brim would move all that follow.
    """
    before, runs = [0, *accumulate(sizes)], [range(len(sizes))]
    while runs:
        run = runs.pop()
        if len(run) == 1 or before[run.stop] - before[run.start] <= most:
            yield run
            continue
        smaller = {at: min(before[at] - before[run.start], before[run.stop] - before[at]) for at in run[1:]}
        _, _, cut = min((max(0, most - 2 * side), ranks[at], at) for at, side in smaller.items())
        runs += range(cut, run.stop), range(run.start, cut)


def _bundles(pieces: list[_Piece], most: int) -> Iterator[list[_Piece]]:
    ranks = [fingerprint(piece.shard.shard.key) for piece in pieces]
    return (pieces[run.start : run.stop] for run in cuts([piece.samples for piece in pieces], ranks, most))


def _pieces_by_kind(export: Export, split: str, ready: Sequence[ShardPlan]) -> Iterator[list[_Piece]]:
    kinds = defaultdict(list)
    for shard in ready:
        for result in results_of(export, split, [shard]):
            for name, group in result["groups"].items():
                # What must not be mixed stays apart, for publishing to refuse. Facts that are text name files.
                kind = {key: value for key, value in group["kinds"][0].items() if key not in ("example", "fps")}
                for number, pack in enumerate(group["packs"]):
                    layout = {key: fact for key, fact in pack["facts"].items() if not isinstance(fact, str)}
                    if "piece" in pack:
                        piece = _Piece(shard, name, number, len(pack["samples"]), pack["facts"], **pack["piece"])
                        kinds[fingerprint(name, pack["bucket"], kind, layout)].append(piece)
    return iter(kinds.values())


def _is_packed(bundle: list[_Piece]) -> bool:
    *firsts, total = accumulate((piece.samples for piece in bundle), initial=0)
    return [(each.files, each.first, each.of) for each in bundle] == [(bundle[0].files, at, total) for at in firsts]


class _Gathering:
    def __init__(self, job: Job, export: Export, split: str) -> None:
        self.job, self.export, self.split = job, export, split
        self.folder = job.paths.export_folder(export, split)
        self.published = set(chain.from_iterable(listed_files(self.folder)))

    def pack(self, bundles: list[list[_Piece]], executor: Executor, progress: Progress) -> None:
        scratch = self.folder / ".converting-shared"
        tasks = [self._task(bundle, scratch / str(number)) for number, bundle in enumerate(bundles)]
        progress.begin(f"gather {self.export.name}", len(tasks), "files")
        try:
            for bundle, staged in zip(bundles, executor.map(repack_parts, tasks), strict=True):
                if isinstance(staged, TaskFailure):
                    raise MolmoAssetsError(f"{self.folder}: packing crashed twice ({staged.cause}). Run again.")
                self._place(bundle, staged)
                progress.advance()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _path(self, piece: _Piece, name: str) -> Path:
        return place_of(self.job, self.export, self.split, posixpath.join(piece.group, name))

    def _task(self, bundle: list[_Piece], staging: Path) -> Repacking:
        parts: list[Part] = []
        for piece in bundle:
            files, end = {name: self._path(piece, name) for name in piece.files}, piece.first + piece.samples
            if parts and (parts[-1].files, parts[-1].samples.stop) == (files, piece.first):
                parts[-1] = replace(parts[-1], samples=range(parts[-1].samples.start, end))
            else:
                parts.append(Part(files, piece.facts, range(piece.first, end)))
        checksums = {self._path(piece, name): checksum for piece in bundle for name, checksum in piece.files.items()}
        return Repacking(self.export, parts, checksums, bundle[0].stem, staging)

    def _place(self, bundle: list[_Piece], staged: Staged) -> None:
        """After a kill, each piece is in its old files or its new ones, and the next publishing sees what is left."""
        head, files = bundle[0], {name: checksum for name, (_, checksum) in staged.files.items()}
        with self.job.lock(head.shard.shard.key):
            names = [posixpath.join(head.group, name) for name in files]
            note_owned(self.job, self.export, self.split, names, head.shard.shard)
        for name, (path, _) in staged.files.items():
            self._path(head, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, self._path(head, name))
        *firsts, total = accumulate((piece.samples for piece in bundle), initial=0)
        for piece, first in zip(bundle, firsts, strict=True):
            with self.job.lock(piece.shard.shard.key):
                moved = replace(piece, facts=staged.pack.facts, files=files, first=first, of=total)
                self._record(piece, moved, staged.pack.sample_files[first : first + piece.samples])

    def _record(self, piece: _Piece, moved: _Piece, sample_files: list[str]) -> None:
        """Each shard's receipt watches the shared files, and the first one's result lists them."""
        step = piece.shard.steps[self.export.shards_asset]
        if (receipt := step.receipt()) is None:
            return  # Another run has redone the shard meanwhile, with other settings.
        if (result := read_document(file := result_file(step, piece.shard.shard, self.split))) is None:
            raise damage_in(file)
        pack = result["groups"][piece.group]["packs"][piece.number]
        pack["facts"] = moved.facts
        pack["piece"] |= {"files": moved.files, "first": moved.first, "of": moved.of}
        for sample, home in zip(pack["samples"], sample_files, strict=True):
            sample["file"] = home
        counts, outputs = dict(receipt.counts), step.outputs()
        for name in piece.files:
            outputs.pop(self._path(piece, name), None)
            if dropped := result["files"].pop(posixpath.join(piece.group, name), None):
                counts["files"], counts["bytes"] = counts["files"] - 1, counts["bytes"] - dropped["bytes"]
        for name, checksum in moved.files.items():
            path = self._path(piece, name)
            outputs[path] = Stamp(checksum["bytes"], path.stat().st_mtime_ns, checksum["sha256"])
            if moved.first == 0:
                result["files"][posixpath.join(piece.group, name)] = checksum
                counts["files"], counts["bytes"] = counts["files"] + 1, counts["bytes"] + checksum["bytes"]
        step.forget()
        write_document(file, result)
        notes = receipt.notes | {"gathered": True}
        step.record(Outcome(counts, outputs | by_content(file), notes, receipt.warnings), receipt.seconds)
        # At once, or the export would need its room twice over.
        for name in piece.files.keys() - moved.files.keys() if piece.samples == piece.of else ():
            if posixpath.join(piece.group, name) not in self.published:
                self._path(piece, name).unlink(missing_ok=True)
