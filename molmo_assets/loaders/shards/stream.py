"""Picks of shards, read, decoded and transformed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from molmo_assets.core.errors import (
    MolmoAssetsError,
    UsageError,
    add_note,
    is_machine_fault,
    is_software_fault,
    suggest,
)
from molmo_assets.io.tars import Damage
from molmo_assets.loaders.shards.decoding import MemberDecoder, decoder_for
from molmo_assets.loaders.shards.order import Order, Pick
from molmo_assets.loaders.shards.spans import Span
from molmo_assets.loaders.shards.windows import decode_window
from molmo_assets.loaders.shares import WorkerSlot
from molmo_assets.loaders.stream import Pass, Sample, Stream, log

Transform = Callable[[Sample], Sample | Iterable[Sample] | None]
_IN_SOME_WINDOWS = ("mask", "optical_flow", "optical_flow_timestep")


class ShardStream(Stream[Pick]):
    on_cuts = "Transforms add samples, so `even` cuts the epoch short. Give it a number."

    def __init__(
        self, plan: Pass, order: Order, decoders: Mapping[str, MemberDecoder], transforms: Sequence[Transform]
    ) -> None:
        super().__init__(plan)
        self.order, self.decoders, self.transforms = order, decoders, transforms

    def share(self, epoch: int, seat: WorkerSlot, taken: int) -> Iterator[Pick]:
        picks = self.order.share(epoch, seat)
        for span, position in islice(picks, taken):
            span.pass_over(position)
        return picks

    def read(self, pick: Pick, seed: int, *, is_resumed: bool) -> tuple[Iterable[Sample], int]:
        sample, faults = self._read(*pick)
        for fault in () if is_resumed else faults:
            self._raise_or_log(fault)
        return () if sample is None else _transformed(sample | {"__seed__": seed}, self.transforms), len(faults)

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
                add_note(
                    error,
                    f"{where}: the decoder failed on {stored.key} by a fault of its own, not of the data. "
                    "If it is not yours, upgrade molmo-assets or report this.",
                )
                raise
            if is_machine_fault(error):
                raise
            raise Damage(f"{where}: {stored.key} cannot be decoded ({type(error).__name__}: {error})") from error
        for key in set(shard.keys or ()) - values.keys():
            if key in _IN_SOME_WINDOWS and self.plan.skips_damage:
                raise Damage(f"{where}: {stored.key} has no {key}")
            hint = suggest(key, {*values, "rgb", "pose", "intrinsics", "action", "language"} - {key})
            hint = "Pass on_error='skip' to leave out such windows." if key in _IN_SOME_WINDOWS else hint
            raise UsageError(f"{where}: {stored.key} has no key '{key}'. {hint}")
        return {"__key__": stored.key, "__url__": url} | {key: values[key] for key in shard.keys or values}

    def _raise_or_log(self, fault: str) -> None:
        if not self.plan.skips_damage:
            raise MolmoAssetsError(f"Damaged sample: {fault}. Copy or export it again, or pass on_error='skip'.")
        log.warning("Skipped a damaged sample: %s.", fault)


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
