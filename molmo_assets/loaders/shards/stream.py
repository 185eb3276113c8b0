"""One worker's pass: picks are read, decoded and transformed, and each result comes with the cursor after it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import MolmoAssetsError, UsageError, is_machine_fault, is_software_fault, suggest
from molmo_assets.io.tars import Damage
from molmo_assets.loaders.shards.decoding import MemberDecoder, decoder_for
from molmo_assets.loaders.shards.order import Order, WorkerSlot, portion
from molmo_assets.loaders.shards.position import Cursor
from molmo_assets.loaders.shards.spans import Span
from molmo_assets.loaders.shards.windows import decode_window

Sample = dict[str, Any]
Transform = Callable[[Sample], Sample | Iterable[Sample] | None]
_IN_SOME_WINDOWS = ("mask", "optical_flow", "optical_flow_timestep")
_log = logging.getLogger("molmo_assets")


@dataclass(frozen=True)
class Stream:
    order: Order
    decoders: Mapping[str, MemberDecoder]
    transforms: Sequence[Transform]
    skips_damage: bool
    epochs: int | None
    per_rank: int | None
    """How many samples every rank must yield in an epoch, if they are evened out."""
    warns_of_cuts: bool

    def run(self, first_epoch: int, seat: WorkerSlot, at: Cursor) -> Iterator[tuple[Sample | None, Cursor]]:
        """None stands for a damaged sample, which only moves the cursor."""
        if self.per_rank is not None and not portion(self.per_rank, seat.worker, seat.workers):
            return
        idle_epochs = 0
        while self.epochs is None or at.epochs_done < self.epochs:
            start = at
            for sample, at in self._epoch(first_epoch + start.epochs_done, seat, start):
                yield sample, at
            idle_epochs = 0 if at.yielded else idle_epochs + 1
            if self.epochs is None and idle_epochs >= 100:
                raise UsageError(
                    f"Worker {seat.worker} of rank {seat.rank} got no sample in 100 epochs. Use fewer workers, "
                    "or see why samples are dropped."
                )
            at = Cursor(at.epochs_done + 1, skipped=at.skipped)

    def _epoch(self, epoch: int, seat: WorkerSlot, at: Cursor) -> Iterator[tuple[Sample | None, Cursor]]:
        quota = None if self.per_rank is None else portion(self.per_rank, seat.worker, seat.workers)
        total = sum(self.order.quotas)
        share = portion(portion(total, seat.rank, seat.ranks), seat.worker, seat.workers)
        if at.yielded == quota or (quota is None and not share):
            return
        picks = self.order.share(epoch, seat) if quota is None else self.order.share_and_more(epoch, seat)
        for span, position in islice(picks, at.taken):
            span.pass_over(position)
        last_fruitful = at.taken
        for span, position in picks:
            sample, faults = self._read(span, position)
            if faults and not at.given:
                for fault in faults:
                    self._raise_or_log(fault)
                at = at._replace(skipped=at.skipped + len(faults))
            if sample is not None:
                sample["__seed__"] = int(fingerprint(self.order.seed, epoch, seat.rank, seat.worker, at.taken)[:8], 16)
                for result in islice(_transformed(sample, self.transforms), at.given, None):
                    at = at._replace(given=at.given + 1, yielded=at.yielded + 1)
                    last_fruitful = at.taken
                    yield result, at
                    if at.yielded == quota:
                        if self.warns_of_cuts and at.taken + 1 < min(share, quota):
                            _log.warning("Transforms add samples, so `even` cuts the epoch short. Give it a number.")
                        return
            at = at._replace(taken=at.taken + 1, given=0)
            if faults:
                yield None, at
            if quota and at.taken - last_fruitful > 2 * total:  # Each sample has then had another turn.
                raise MolmoAssetsError("Every sample is damaged or dropped, so the ranks cannot be evened out.")

    def _read(self, span: Span, position: int) -> tuple[Sample | None, list[str]]:
        try:
            sample, faults = self._decoded(span, position), []
        except Damage as damage:
            sample, faults = None, [str(damage)]
        if position == span.shard.samples - 1:
            where = f"{span.shard.folder}/*/{span.shard.name}" if span.shard.is_paired else span.shard.tars()[0]
            faults += [f"{where} goes on after its {span.shard.samples} samples, so it is mispaired"] * span.surplus
        return sample, faults

    def _decoded(self, span: Span, position: int) -> Sample:
        stored, shard = span.take(position), span.shard
        where, values = shard.tars()[0], {}
        url = where.url
        try:
            if shard.is_paired:
                for key, (name, content) in stored.contents.items():
                    where = shard.folder / key / shard.name
                    values[key] = decoder_for(key, name, self.decoders)(content)
            else:
                values = decode_window(stored.contents, self.decoders)
        except Exception as error:  # Each library has its own for bad bytes.
            if is_software_fault(error):
                error.add_note(
                    f"{where}: the decoder failed on {stored.key} by a fault of its own, not of the data. "
                    "If it is not yours, upgrade molmo-assets or report this."
                )
                raise
            if is_machine_fault(error):
                raise
            raise Damage(f"{where}: {stored.key} cannot be decoded ({type(error).__name__}: {error})") from error
        for key in set(shard.keys or ()) - values.keys():
            if key in _IN_SOME_WINDOWS and self.skips_damage:
                raise Damage(f"{where}: {stored.key} has no {key}")
            hint = suggest(key, {*values, "rgb", "pose", "intrinsics", "action", "language"} - {key})
            hint = "Pass on_error='skip' to leave out such windows." if key in _IN_SOME_WINDOWS else hint
            raise UsageError(f"{where}: {stored.key} has no key '{key}'. {hint}")
        return {"__key__": stored.key, "__url__": url} | {key: values[key] for key in shard.keys or values}

    def _raise_or_log(self, fault: str) -> None:
        if not self.skips_damage:
            raise MolmoAssetsError(f"Damaged sample: {fault}. Copy or export it again, or pass on_error='skip'.")
        _log.warning("Skipped a damaged sample: %s.", fault)


def _transformed(sample: Sample, transforms: Sequence[Transform]) -> Iterator[Sample]:
    if not transforms:
        yield sample
        return
    marks = {name: sample[name] for name in ("__key__", "__seed__")}
    results = transforms[0](sample)
    for result in () if results is None else [results] if isinstance(results, Mapping) else results:
        if not isinstance(result, Mapping):
            raise UsageError(f"A transform gave a {type(result).__name__}. Return a dict, several dicts, or None.")
        yield from _transformed(marks | dict(result), transforms[1:])
