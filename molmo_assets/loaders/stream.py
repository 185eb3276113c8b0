"""One worker's pass: each pick gives some samples, and each of those comes with the cursor after it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.loaders.position import Cursor
from molmo_assets.loaders.shares import WorkerSlot, portion

Sample = dict[str, Any]
_Pick = TypeVar("_Pick")
log = logging.getLogger("molmo_assets")


@dataclass(frozen=True)
class Pass:
    quotas: Sequence[int]
    """How many picks an epoch takes from each root."""
    seed: int
    epochs: int | None
    per_rank: int | None
    """How many samples every rank must yield in an epoch, if they are evened out."""
    warns_of_cuts: bool
    skips_damage: bool

    def picks_of(self, seat: WorkerSlot) -> int:
        return portion(portion(sum(self.quotas), seat.rank, seat.ranks), seat.worker, seat.workers)


class Stream(ABC, Generic[_Pick]):
    on_cuts: ClassVar[str]
    """The warning for when picks give more samples than `even` allows for."""

    def __init__(self, plan: Pass) -> None:
        self.plan = plan

    @abstractmethod
    def share(self, epoch: int, seat: WorkerSlot, taken: int) -> Iterator[_Pick]:
        """A worker's picks, but for the first `taken`."""

    @abstractmethod
    def read(self, pick: _Pick, seed: int, *, is_resumed: bool) -> tuple[Iterable[Sample], int]:
        """Its samples, and how much damage it counts. One that `is_resumed` has had its damage reported."""

    def run(self, first_epoch: int, seat: WorkerSlot, at: Cursor) -> Iterator[tuple[Sample | None, Cursor]]:
        """None stands for a damaged sample, which only moves the cursor."""
        per_rank, epochs = self.plan.per_rank, self.plan.epochs
        if per_rank is not None and not portion(per_rank, seat.worker, seat.workers):
            return
        idle_epochs = 0
        while epochs is None or at.epochs_done < epochs:
            start = at
            for sample, at in self._epoch(first_epoch + start.epochs_done, seat, start):
                yield sample, at
            idle_epochs = 0 if at.yielded else idle_epochs + 1
            if epochs is None and idle_epochs >= 100:
                raise UsageError(
                    f"Worker {seat.worker} of rank {seat.rank} got no sample in 100 epochs. Use fewer workers, "
                    "or see why samples are dropped."
                )
            at = Cursor(at.epochs_done + 1, skipped=at.skipped)

    def _epoch(self, epoch: int, seat: WorkerSlot, at: Cursor) -> Iterator[tuple[Sample | None, Cursor]]:
        plan = self.plan
        quota = None if plan.per_rank is None else portion(plan.per_rank, seat.worker, seat.workers)
        total, share = sum(plan.quotas), plan.picks_of(seat)
        if at.yielded == quota or (quota is None and not share):
            return
        last_fruitful = at.taken
        for pick in (self.share if quota is None else self._share_and_more)(epoch, seat, at.taken):
            seed = int(fingerprint(plan.seed, epoch, seat.rank, seat.worker, at.taken)[:8], 16)
            samples, damaged = self.read(pick, seed, is_resumed=bool(at.given))
            if not at.given:
                at = at._replace(skipped=at.skipped + damaged)
            for sample in islice(samples, at.given, None):
                at = at._replace(given=at.given + 1, yielded=at.yielded + 1)
                last_fruitful = at.taken
                yield sample, at
                if at.yielded == quota:
                    if plan.warns_of_cuts and at.taken + 1 < min(share, quota):
                        log.warning(self.on_cuts)
                    return
            at = at._replace(taken=at.taken + 1, given=0)
            if damaged:
                yield None, at
            if quota and at.taken - last_fruitful > 2 * total:  # Each sample has then had another turn.
                raise MolmoAssetsError("Every sample is damaged or dropped, so the ranks cannot be evened out.")

    def _share_and_more(self, epoch: int, seat: WorkerSlot, taken: int) -> Iterator[_Pick]:
        """Goes on with the others' shares, for ever. A worker's own may be empty."""
        while True:
            if taken < (size := self.plan.picks_of(seat)):
                yield from self.share(epoch, seat, taken)
            taken, seat = max(0, taken - size), seat.next()
