"""How far a pass has come, and the memory through which a DataLoader's workers learn where to start."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from molmo_assets.core.errors import UsageError
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.loaders.torch_link import shared_integers

MAX_WORKERS = 256


class Cursor(NamedTuple):
    """One worker's place."""

    epochs_done: int = 0
    taken: int = 0
    """Stored samples of this epoch that are wholly dealt with."""
    given: int = 0
    """What the transforms have already yielded from the next one."""
    yielded: int = 0
    skipped: int = 0


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    """The first of this pass."""
    cursors: tuple[Cursor, ...] = ()
    """For each worker. There are none until a pass has yielded something."""
    turn: int = 0
    """The worker whose batch comes next."""

    def cursor(self, worker: int, workers: int) -> Cursor:
        if self.cursors and len(self.cursors) != workers:
            raise UsageError(
                f"The state was saved inside an epoch with {len(self.cursors)} worker(s), but now there are {workers}. "
                "Use as many as then, or start the next epoch with set_epoch()."
            )
        return self.cursors[worker] if self.cursors else Cursor()

    def moved(self, worker: int, workers: int, cursor: Cursor) -> "Position":
        cursors = self.cursors or (Cursor(),) * workers
        return replace(self, cursors=(*cursors[:worker], cursor, *cursors[worker + 1 :]))

    def stored(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        place = {"epoch": self.epoch, "turn": self.turn, "cursors": [list(cursor) for cursor in self.cursors]}
        return {"format_version": FORMAT_VERSION, **identity, **place}

    @classmethod
    def from_stored(cls, state: Mapping[str, Any], identity: Mapping[str, Any], kind: str) -> "Position":
        try:
            if state["format_version"] > FORMAT_VERSION:
                raise UsageError("The state is from a later release. Upgrade molmo-assets.")
            cursors = tuple(Cursor(*map(int, cursor)) for cursor in state["cursors"])
            position = cls(int(state["epoch"]), cursors, int(state["turn"]))
            if len(cursors) > MAX_WORKERS or min(position.epoch, position.turn, *map(min, cursors)) < 0:
                raise ValueError
            # Between passes the epoch is all that counts, so ranks and data may change there.
            differing = [name for name in identity if cursors and state[name] != identity[name]]
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"This is not {kind}'s state. Give what state_dict() returned.") from None
        for name in differing:
            raise UsageError(
                f"The state was saved with {name}={state[name]!r}, but this dataset has {identity[name]!r}. "
                "Make the dataset as it was then, or start the next epoch with set_epoch()."
            )
        return position


class SharedPosition:
    """Persistent workers keep their first copy of the dataset, so this is how later epochs and states reach them."""

    _EPOCH, _TURN, _SAVED_WORKERS, _WORKERS, _HAS_RUN, _SKIPPED = range(6)
    _CURSORS = _SKIPPED + MAX_WORKERS

    def __init__(self) -> None:
        self._memory = shared_integers(np.zeros(self._CURSORS + MAX_WORKERS * len(Cursor._fields), np.int64))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._memory = shared_integers(fields["_memory"])  # A copy of the dataset needs to reach its workers too.

    @property
    def _cells(self) -> Any:
        return self._memory if isinstance(self._memory, np.ndarray) else self._memory.numpy()

    @property
    def _cursors(self) -> Any:
        return self._cells[self._CURSORS :].reshape(MAX_WORKERS, -1)

    def post(self, position: Position) -> None:
        self._cells[: self._WORKERS] = position.epoch, position.turn, len(position.cursors)
        self._cells[self._HAS_RUN] = 0
        for worker, cursor in enumerate(position.cursors):
            self._cursors[worker] = cursor

    def claim(self, worker: int, workers: int) -> tuple[int, Position]:
        """Which worker this one stands in for, and where it starts. A posted cursor is good for one pass."""
        epoch, turn, saved_workers = self._cells[: self._WORKERS].tolist()
        # A DataLoader always asks its first worker first, so that one takes over from whose turn it was.
        worker = (worker + turn) % workers
        cursors = tuple(Cursor(*row) for row in self._cursors[:saved_workers].tolist())
        self._cursors[worker], self._cells[self._HAS_RUN] = 0, 1
        return worker, Position(epoch, cursors)

    @property
    def has_run(self) -> bool:
        """Whether workers have started since the last post."""
        return bool(self._cells[self._HAS_RUN])

    def count_skipped(self, worker: int, workers: int, skipped: int) -> None:
        self._cells[self._WORKERS], self._cells[self._SKIPPED + worker] = workers, skipped

    @property
    def skipped(self) -> int:
        return int(self._cells[self._SKIPPED : self._SKIPPED + self._cells[self._WORKERS]].sum())
