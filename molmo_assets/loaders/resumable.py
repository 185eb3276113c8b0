"""What the iterable datasets share: ranks, epochs and state."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

from molmo_assets.core.errors import UsageError
from molmo_assets.loaders.position import MAX_WORKERS, Cursor, Position, SharedPosition
from molmo_assets.loaders.shares import WorkerSlot, apportion, portion
from molmo_assets.loaders.stream import Pass, Sample, Stream
from molmo_assets.loaders.torch_link import Base, rank_place, worker_place

Even = Literal["pad", "drop"] | int | None
OnError = Literal["raise", "skip"]
_Batch = TypeVar("_Batch")
_CURSOR = "__cursor__"


class ResumableDataset(Base):
    """A subclass finds its roots after this `__init__`, has `_plan` share them out, and ends with `_follow`."""

    _kind: ClassVar[str]
    """Its public name, with an article."""

    def __init__(
        self,
        roots: int,
        weights: Sequence[float] | None,
        rank: int | None,
        world_size: int | None,
        even: Even,
        epochs: int | None,
        on_error: OnError,
    ) -> None:
        require = self._require
        require(epochs is None or is_count(epochs, 1), "`epochs` is 1 or more, or None for no end.")
        require(even in (None, "pad", "drop") or is_count(even, 1), "`even` is 'pad', 'drop' or a number of samples.")
        require(on_error in ("raise", "skip"), "`on_error` is 'raise' or 'skip'.")
        require((rank is None) == (world_size is None), "Give both `rank` and `world_size`, or neither.")
        rank, world_size = rank_place() if rank is None or world_size is None else (rank, world_size)
        require(0 <= rank < world_size, f"`rank` is {rank}, but must be from 0 to {world_size - 1}.")
        if weights is not None:
            are_usable = len(weights) == roots and all(0 <= w < math.inf for w in weights) and sum(weights) > 0
            require(are_usable, f"`weights` needs {roots} numbers, none below 0 and not all 0.")
        self._seat = WorkerSlot(int(rank), int(world_size))
        self._weights, self._even, self._epochs, self._skips_damage = weights, even, epochs, on_error == "skip"

    def _plan(self, sizes: Sequence[int], seed: int) -> Pass:
        weights, even, ranks = self._weights, self._even, self._seat.ranks
        quotas = list(sizes) if weights is None else apportion(sum(sizes), weights)
        for number, weight in enumerate(() if weights is None else weights):
            self._require(quotas[number] > 0 or weight == 0, f"Root {number}'s weight gives it no sample. Raise it.")
        total = sum(quotas)
        per_rank = {"pad": -(-total // ranks), "drop": total // ranks}[even] if isinstance(even, str) else even
        self._require(per_rank != 0, f"{total} samples are too few for {ranks} ranks. Pass even='pad'.")
        return Pass(quotas, int(seed), self._epochs, per_rank, isinstance(even, str), self._skips_damage)

    def _follow(self, stream: Stream[Any], **identity: object) -> None:
        """`identity` is what else must be the same for a state from inside an epoch to fit."""
        self._stream = stream
        self._identity = identity | {
            "samples_by_root": stream.plan.quotas,
            "seed": stream.plan.seed,
            "rank": self._seat.rank,
            "world_size": self._seat.ranks,
            "even": self._even,
            "epochs": self._epochs,
        }
        self._board = SharedPosition()
        self._own_start: Position | None = None
        """A state that was loaded inside a worker, as torchdata's StatefulDataLoader does it."""
        self._start_at(Position())

    def __len__(self) -> int:
        """This rank's samples in one epoch. Unless `even` is set, that is before transforms and skips."""
        return self._stream.plan.per_rank or portion(sum(self._stream.plan.quotas), self._seat.rank, self._seat.ranks)

    @property
    def epoch(self) -> int:
        """The epoch with which the current or next pass starts."""
        return self._position.epoch

    @property
    def skipped(self) -> int:
        """How much damage this rank has skipped in the latest pass, in all its workers."""
        return self._board.skipped

    def set_epoch(self, epoch: int) -> None:
        """A state that was just loaded for that epoch stays in force."""
        self._require(is_count(epoch, 0), "An epoch is a whole number from 0.")
        if epoch != self.epoch or not self._is_fresh or self._board.has_run:
            self._start_at(Position(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        is_known = self._is_tracked or worker_place() is not None or not self._board.has_run
        self._require(is_known, "Workers read ahead of your loop. To save its place, iterate dataset.track(loader).")
        return self._position.stored(self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = Position.from_stored(state, self._identity, self._kind)
        if worker_place() is None:
            self._start_at(position)
            for worker, cursor in enumerate(position.cursors):
                self._board.count_skipped(worker, len(position.cursors), cursor.skipped)
        else:
            self._position = self._own_start = position

    def __iter__(self) -> Iterator[Sample]:
        if (place := worker_place()) is None:
            self._begin_pass()
            self._board.post(Position(self.epoch))
            return self._samples(self._seat, self._position.cursor(0, 1), in_worker=False)
        return self._samples_of_worker(*place)

    def track(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        """One pass of a DataLoader over this dataset. It keeps `state_dict()` exact, and moves on to the next epoch."""
        if not getattr(loader, "num_workers", 0):
            yield from loader
            return
        self._begin_pass()
        self._board.post(self._position)
        self._is_tracked = True
        for batch in loader:
            worker, workers, *cursor = map(int, self._last_cursor(batch).split())
            self._position = replace(
                self._position.moved(worker, workers, Cursor(*cursor)), turn=(worker + 1) % workers
            )
            yield batch
        self._end_pass()

    def _start_at(self, position: Position) -> None:
        self._start = self._position = position
        self._is_fresh, self._is_tracked = True, False
        self._board.post(position)

    def _begin_pass(self) -> None:
        self._position = self._start  # Also after a pass that was broken off, such as a look at the first sample.
        self._is_fresh = self._is_tracked = False

    def _end_pass(self) -> None:
        self._start_at(Position(self.epoch + (self._stream.plan.epochs or 0)))

    def _samples_of_worker(self, worker: int, workers: int) -> Iterator[Sample]:
        claimed, posted = self._board.claim(worker % MAX_WORKERS, min(workers, MAX_WORKERS))
        worker, self._position = (worker, self._own_start) if self._own_start else (claimed, posted)
        self._own_start = None

        def samples() -> Iterator[Sample]:
            # An error raised before the first sample would kill a persistent worker, and never be shown.
            self._require(workers <= MAX_WORKERS, f"A DataLoader may have up to {MAX_WORKERS} workers.")
            seat = replace(self._seat, worker=worker, workers=workers)
            yield from self._samples(seat, self._position.cursor(worker, workers), in_worker=True)

        return samples()

    def _samples(self, seat: WorkerSlot, start: Cursor, *, in_worker: bool) -> Iterator[Sample]:
        position = self._position
        self._board.count_skipped(seat.worker, seat.workers, start.skipped)
        for sample, cursor in self._stream.run(position.epoch, seat, start):
            self._position = position.moved(seat.worker, seat.workers, cursor)
            self._board.count_skipped(seat.worker, seat.workers, cursor.skipped)
            if sample is not None:
                yield (
                    sample | {_CURSOR: " ".join(map(str, (seat.worker, seat.workers, *cursor)))}
                    if in_worker
                    else sample
                )
        if not in_worker:
            self._end_pass()

    def _last_cursor(self, batch: Any) -> str:
        last = batch[-1] if isinstance(batch, list | tuple) else batch
        self._require(
            isinstance(last, Mapping) and _CURSOR in last, f"track() needs `{_CURSOR}`. Keep it in your collate_fn."
        )
        return str(last[_CURSOR] if isinstance(last[_CURSOR], str) else last[_CURSOR][-1])

    def _require(self, condition: bool, sentence: str) -> None:
        if not condition:
            raise UsageError(f"{self._kind.split()[-1]}: {sentence}")


def is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= least
