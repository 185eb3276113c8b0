"""Takes N episodes from a fixed order, spread over houses. A larger N takes the same ones, and more."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Quota(Generic[_T]):
    """The first round takes `per_house` from each house. If all houses do not fill it, so does a second, and so on."""

    def __init__(self, count: int, per_house: int) -> None:
        self._count, self._per_house = count, per_house
        self._seen: Counter[Hashable] = Counter()
        self._rounds: list[list[_T]] = [[]]

    def offer(self, episode: _T, house: Hashable) -> None:
        number = self._seen[house] // self._per_house
        self._seen[house] += 1
        if number == len(self._rounds):
            self._rounds.append([])
        self._rounds[number].append(episode)

    @property
    def missing(self) -> int:
        """Once this is 0, no later offer changes the result."""
        return max(0, self._count - len(self._rounds[0]))

    def taken(self) -> list[_T]:
        return [episode for each in self._rounds for episode in each][: self._count]


def in_equal_shares(queues: Sequence[Sequence[_T]], count: int) -> list[_T]:
    """The queues take turns, and one that has run out leaves its turn to the others."""
    turns = sorted((place, number) for number, queue in enumerate(queues) for place in range(min(len(queue), count)))
    return [queues[number][place] for place, number in turns[:count]]
