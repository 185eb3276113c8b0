"""Ticks to samples: it opens each piece's episodes in turn, and deals with those that are damaged."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from random import Random
from threading import Event

from molmo_assets.core.errors import MISFITS, BadEpisode, MolmoAssetsError, Reason, UsageError
from molmo_assets.io.hub.retries import stop_waiting_on
from molmo_assets.loaders.episodes.footage import Footage
from molmo_assets.loaders.episodes.order import Order, Piece
from molmo_assets.loaders.episodes.root import Listed, Unlistable
from molmo_assets.loaders.episodes.shaping import ONE_ROBOT, Layout, Shaper
from molmo_assets.loaders.episodes.steps import OpenEpisode, weighted_steps
from molmo_assets.loaders.shares import WorkerSlot
from molmo_assets.loaders.stream import Pass, Sample, Stream, log

MISFITS_BEFORE_DOUBT = 20
_TICKS_AHEAD, _DOWNLOADS_AT_ONCE = 2048, 4


@dataclass
class _Visit:
    """A worker's time with one piece."""

    piece: Piece
    epoch: int
    listed: Sequence[Listed | Unlistable] | None = None
    starts: Sequence[int] = ()
    """Of each of `listed`, in their own ticks; and last, the end."""
    current: int = -1
    """Which of them is open."""
    steps: Sequence[int] = ()
    episode: OpenEpisode | None = None
    is_damaged: bool = False
    is_ordered: bool = False
    """Whether its download has been asked for."""


_Pick = tuple[_Visit, int]


@dataclass
class _Findings:
    """What a process has seen so far."""

    layout: Layout | None
    misfits: set[str] = field(default_factory=set)
    empty_in_a_row: int = 0
    has_fitted: set[int] = field(default_factory=set)


class EpisodeStream(Stream[_Pick]):
    on_cuts = "There are more steps than estimated, so `even` cuts the epoch short. Give it a number."

    def __init__(self, plan: Pass, order: Order, shapers: Sequence[Shaper], layout: Layout | None) -> None:
        super().__init__(plan)
        self.order, self.shapers, self._found = order, shapers, _Findings(layout)

    def share(self, epoch: int, seat: WorkerSlot, taken: int) -> Iterator[_Pick]:
        picks = self._with_visits(epoch, seat, taken)
        room = [row.packages_for(seat) * row.sizes.mean() for row in self.order.rows if row.cached_units is not None]
        return self._fetching_ahead(picks, min(_TICKS_AHEAD, *room)) if room else picks

    def read(self, pick: _Pick, seed: int, *, is_resumed: bool) -> tuple[list[Sample], int]:
        """A damaged episode is named where it is met. It counts at its last tick, so once, however it is cut up."""
        visit, tick = pick
        if visit.listed is None:
            visit.listed = self._episodes_of(visit.piece)
            visit.starts = [0, *accumulate(each.ticks for each in visit.listed)]
        samples, damaged = list[Sample](), 0
        for position in self._positions(visit, range(tick, tick + 1)):
            number = bisect_right(visit.starts, position) - 1
            own, ticks = position - visit.starts[number], visit.listed[number].ticks
            try:
                if number != visit.current:
                    self._open(visit, number, own)
                if episode := visit.episode:
                    steps = visit.steps[slice(*_scaled(range(own, own + 1), ticks, len(visit.steps)))]
                    samples += [episode.sample(step, (seed + len(samples) + n) % 2**32) for n, step in enumerate(steps)]
            except BadEpisode as why:
                visit.episode, visit.is_damaged = None, why.reason != Reason.TRANSFORM
                if visit.is_damaged:
                    self._report(visit, visit.listed[number], why)
            damaged += visit.is_damaged and own == ticks - 1
        if tick == visit.piece.ticks[-1]:
            visit.episode = None
        return samples, damaged

    def _episodes_of(self, piece: Piece) -> list[Listed | Unlistable]:
        stretching, root = self.order.rows[piece.root].stretching, self.shapers[piece.root].root
        listed = [replace(each, ticks=max(1, round(each.ticks * stretching))) for each in root.episodes(piece.unit)]
        if self.order.shuffle and len(listed) > 1:
            Random(f"{self.plan.seed} {piece.root} {piece.lap} {piece.unit}").shuffle(listed)
        self._found.empty_in_a_row = 0 if listed else self._found.empty_in_a_row + 1
        if self._found.empty_in_a_row == MISFITS_BEFORE_DOUBT:
            log.warning(
                "%s: %d packages in a row had no episode to use. Check `where`.", root.name, MISFITS_BEFORE_DOUBT
            )
        return listed

    def _with_visits(self, epoch: int, seat: WorkerSlot, taken: int) -> Iterator[_Pick]:
        visits: dict[Piece, _Visit] = {}
        for piece, tick in self.order.share(epoch, seat, taken):
            visit = visits.pop(piece, None) or _Visit(piece, epoch)
            if tick != piece.ticks[-1]:
                visits[piece] = visit
            yield visit, tick

    def _fetching_ahead(self, picks: Iterator[_Pick], ticks: float) -> Iterator[_Pick]:
        yield from islice(picks, 1)  # Its package gets the whole link to itself.
        waiting, stop = deque[_Pick](), Event()
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "fetch-ahead", stop_waiting_on, (stop,))
        try:
            for visit, tick in picks:
                if not visit.is_ordered:
                    visit.is_ordered = True
                    # Whatever fails here fails again when the package is needed, and is dealt with then.
                    pool.submit(self._fetch, visit.piece)
                waiting.append((visit, tick))
                if len(waiting) > ticks:
                    yield waiting.popleft()
            while waiting:
                yield waiting.popleft()
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, piece: Piece) -> None:
        with self.shapers[piece.root].root.holding(piece.unit):
            pass

    def _positions(self, visit: _Visit, ticks: range) -> range:
        """From the unit's ticks to those of its episodes, in a row."""
        return range(*_scaled(ticks, int(self.order.rows[visit.piece.root].sizes[visit.piece.unit]), visit.starts[-1]))

    def _open(self, visit: _Visit, number: int, first: int) -> None:
        assert visit.listed
        piece, listed, shaper = visit.piece, visit.listed[number], self.shapers[visit.piece.root]
        visit.current, visit.episode, visit.is_damaged = number, None, False
        if isinstance(listed, Unlistable):
            raise BadEpisode(Reason.SOURCE_UNREADABLE, listed.sentence)
        # Those who share an episode must draw alike.
        random = Random(f"{self.plan.seed} {visit.epoch} {piece.root} {piece.lap} {listed.ref.id}")
        stop = min(listed.ticks, self._positions(visit, piece.ticks).stop - visit.starts[number])
        with shaper.root.holding(piece.unit):
            shaped = shaper.shape(listed, random)
            self._found.layout = self._found.layout or shaped.layout
            self._found.layout.require_same(shaped.layout, ONE_ROBOT)
            visit.steps = weighted_steps(shaped.exported, shaper.options.grasp_weight, random)
            own = visit.steps[slice(*_scaled(range(first, stop), listed.ticks, len(visit.steps)))]
            footage = Footage(seeks=not self.plan.skips_damage, in_memory=shaper.root.cached_units is not None)
            visit.episode = OpenEpisode(shaped, own, shaper, footage)
        self._found.has_fitted.add(piece.root)

    def _report(self, visit: _Visit, listed: Listed | Unlistable, why: BadEpisode) -> None:
        root, found = self.shapers[visit.piece.root].root, self._found
        fault = f"{root.name}: " + (why.sentence if isinstance(listed, Unlistable) else f"{listed.ref.label}: {why}")
        is_misfit = why.reason in (*MISFITS, Reason.CAMERA_INVALID, Reason.STATE_MISSING)
        if is_misfit and visit.piece.root not in found.has_fitted:
            found.misfits.add(fault)
            if len(found.misfits) >= MISFITS_BEFORE_DOUBT:  # A misspelt camera must not fetch terabytes for nothing.
                raise UsageError(f"No episode so far fits. {fault} Check the arguments.") from None
        if not self.plan.skips_damage:
            remedy = "Check the arguments" if is_misfit else root.remedy
            raise MolmoAssetsError(f"{fault} {remedy}, or pass on_error='skip'.") from None
        log.warning("Skipped (%s) %s", why.reason, fault)


def _scaled(part: range, whole: int, other_whole: int) -> tuple[int, int]:
    """The same share of another length. Parts that meet give parts that meet, so nothing is lost or comes twice."""
    return -(-part.start * other_whole // whole), -(-part.stop * other_whole // whole)
