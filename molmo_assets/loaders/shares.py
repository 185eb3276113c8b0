"""How an epoch is shared out: among roots by weight, then among ranks, then among their workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class WorkerSlot:
    rank: int
    ranks: int
    worker: int = 0
    workers: int = 1

    def next(self) -> "WorkerSlot":
        worker, rank = divmod((self.worker * self.ranks + self.rank + 1) % (self.ranks * self.workers), self.ranks)
        return WorkerSlot(rank, self.ranks, worker, self.workers)


def portion(total: int, part: int, parts: int) -> int:
    return total // parts + (part < total % parts)


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    edges = [0, *(round(total * (edge / sum(weights))) for edge in accumulate(weights))]
    return [edges[n + 1] - edges[n] for n in range(len(weights))]


def _cut(stretches: list[range], part: int, parts: int) -> list[range]:
    """The remainders go to the parts in turn, so that a part's total is its `portion` of the whole."""
    pieces, before = [], 0
    for stretch in stretches:
        sizes = [portion(before + len(stretch), n, parts) - portion(before, n, parts) for n in range(part + 1)]
        pieces.append(stretch[sum(sizes[:-1]) : sum(sizes)])
        before += len(stretch)
    return pieces


def share_of(quotas: Sequence[int], epoch: int, seat: WorkerSlot) -> list[range]:
    """A root is an endless row. An epoch takes the next `quota` of each, and a worker one stretch of that."""
    stretches = [range(epoch * quota, (epoch + 1) * quota) for quota in quotas]
    return _cut(_cut(stretches, seat.rank, seat.ranks), seat.worker, seat.workers)
