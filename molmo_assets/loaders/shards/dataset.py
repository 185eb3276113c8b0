"""The public face: arguments, epochs and state."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.loaders.shards.decoding import MemberDecoder
from molmo_assets.loaders.shards.order import Order, WorkerSlot, apportion, portion
from molmo_assets.loaders.shards.position import MAX_WORKERS, Cursor, Position, SharedPosition
from molmo_assets.loaders.shards.roots import Root, find_shards
from molmo_assets.loaders.shards.stream import Sample, Stream, Transform
from molmo_assets.loaders.shards.torch_link import Base, rank_place, worker_place

_Batch = TypeVar("_Batch")
_CURSOR = "__cursor__"


class ShardDataset(Base):
    """Decoded samples of `cosmos` and `webdataset` exports, and of other wdinfo sets. See docs/loaders.md."""

    def __init__(
        self,
        roots: Root | Sequence[Root],
        *,
        keys: Sequence[str] | None = None,
        weights: Sequence[float] | None = None,
        shuffle: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: Literal["pad", "drop"] | int | None = None,
        epochs: int | None = 1,
        decoders: Mapping[str, MemberDecoder] | None = None,
        transforms: Sequence[Transform] = (),
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        roots = [roots] if isinstance(roots, str | os.PathLike | Mapping) else list(roots)
        _require(bool(roots), "`roots` is empty. Give at least one.")
        _require(_is_count(shuffle, 0), "`shuffle` is the buffer's size: 0, or a number of samples such as 1000.")
        _require(epochs is None or _is_count(epochs, 1), "`epochs` is 1 or more, or None for no end.")
        _require(even in (None, "pad", "drop") or _is_count(even, 1), "`even` is 'pad', 'drop' or a number of samples.")
        _require(on_error in ("raise", "skip"), "`on_error` is 'raise' or 'skip'.")
        _require(isinstance(transforms, Sequence) and all(map(callable, transforms)), "`transforms` lists functions.")
        _require(all(map(callable, (decoders or {}).values())), "`decoders` maps keys or extensions to functions.")
        _require((rank is None) == (world_size is None), "Give both `rank` and `world_size`, or neither.")
        rank, world_size = rank_place() if rank is None or world_size is None else (rank, world_size)
        _require(0 <= rank < world_size, f"`rank` is {rank}, but must be from 0 to {world_size - 1}.")
        if weights is not None:
            are_usable = len(weights) == len(roots) and all(0 <= w < math.inf for w in weights) and sum(weights) > 0
            _require(are_usable, f"`weights` needs {len(roots)} numbers, none below 0 and not all 0.")

        shards = [find_shards(root, keys) for root in roots]
        sizes = [sum(shard.samples for shard in root) for root in shards]
        quotas = sizes if weights is None else apportion(sum(sizes), weights)
        for number, weight in enumerate(() if weights is None else weights):
            _require(quotas[number] > 0 or weight == 0, f"Root {number}'s weight gives it no sample. Raise it.")
        total = sum(quotas)
        per_rank = (
            {"pad": -(-total // world_size), "drop": total // world_size}[even] if isinstance(even, str) else even
        )
        _require(per_rank != 0, f"{total} samples are too few for {world_size} ranks. Pass even='pad'.")

        order = Order(shards, quotas, bool(shuffle) or weights is not None, int(shuffle), int(seed))
        self._stream = Stream(
            order, dict(decoders or {}), tuple(transforms), on_error == "skip", epochs, per_rank, isinstance(even, str)
        )
        self._seat = WorkerSlot(int(rank), int(world_size))
        self._identity = {
            "shards": fingerprint([[(shard.name, shard.samples) for shard in root] for root in shards]),
            "samples_by_root": quotas,
            "shuffle": order.shuffle,
            "seed": order.seed,
            "rank": self._seat.rank,
            "world_size": self._seat.ranks,
            "even": even,
            "epochs": epochs,
        }
        self._board = SharedPosition()
        self._own_start: Position | None = None
        """A state that was loaded inside a worker, as torchdata's StatefulDataLoader does it."""
        self._start_at(Position())

    def __len__(self) -> int:
        """This rank's samples in one epoch. Unless `even` is set, that is before transforms and skips."""
        return self._stream.per_rank or portion(sum(self._stream.order.quotas), self._seat.rank, self._seat.ranks)

    @property
    def epoch(self) -> int:
        """The epoch with which the current or next pass starts."""
        return self._position.epoch

    @property
    def skipped(self) -> int:
        """Damaged samples that this rank has skipped in the latest pass, in all its workers."""
        return self._board.skipped

    def set_epoch(self, epoch: int) -> None:
        """A state that was just loaded for that epoch stays in force."""
        _require(_is_count(epoch, 0), "An epoch is a whole number from 0.")
        if epoch != self.epoch or not self._is_fresh or self._board.has_run:
            self._start_at(Position(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        is_known = self._is_tracked or worker_place() is not None or not self._board.has_run
        _require(is_known, "Workers read ahead of your loop. To save its place, iterate dataset.track(loader).")
        return self._position.stored(self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = Position.from_stored(state, self._identity)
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
            worker, workers, *cursor = map(int, _last_cursor(batch).split())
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
        self._start_at(Position(self.epoch + (self._stream.epochs or 0)))

    def _samples_of_worker(self, worker: int, workers: int) -> Iterator[Sample]:
        claimed, posted = self._board.claim(worker % MAX_WORKERS, min(workers, MAX_WORKERS))
        worker, self._position = (worker, self._own_start) if self._own_start else (claimed, posted)
        self._own_start = None

        def samples() -> Iterator[Sample]:
            # An error raised before the first sample would kill a persistent worker, and never be shown.
            _require(workers <= MAX_WORKERS, f"A DataLoader may have up to {MAX_WORKERS} workers.")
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


def _last_cursor(batch: Any) -> str:
    last = batch[-1] if isinstance(batch, list | tuple) else batch
    _require(isinstance(last, Mapping) and _CURSOR in last, f"track() needs `{_CURSOR}`. Keep it in your collate_fn.")
    return str(last[_CURSOR] if isinstance(last[_CURSOR], str) else last[_CURSOR][-1])


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= least


def _require(condition: bool, sentence: str) -> None:
    if not condition:
        raise UsageError(f"ShardDataset: {sentence}")
