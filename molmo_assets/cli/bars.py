"""Progress bars on stderr. Where that is not a terminal, there is a line for each shard, and one in each silence."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from rich import progress as rich
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from molmo_assets.cli.output import printable
from molmo_assets.core.progress import Progress, Unit

_SILENCE_S, _RATE_WINDOW_S, _MOST_BARS = 30, 60, 10


def _amount(task: rich.Task) -> str:
    done, total, unit = int(task.completed), int(task.total or 0), task.fields["unit"]
    if unit == "bytes":
        return f"{decimal(min(done, total))} of {decimal(total)}"
    return f"{done:,} of {total:,} {unit}" if total else f"{done:,} {unit}"


def _left(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 90:
        return f"about {seconds:.0f} s left"
    return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"


class _Figures(rich.ProgressColumn):
    def __init__(self, describe: Callable[[rich.Task], str]) -> None:
        super().__init__()
        self._describe = describe

    def render(self, task: rich.Task) -> Text:
        return Text(self._describe(task))


class _Totals:
    """Of the whole command: what it has downloaded, how fast of late, and how long its shards will still take."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._bytes = clock, 0
        self._marks = deque[tuple[float, int]]()
        self.expect({})

    def expect(self, weights: Mapping[str, int]) -> None:
        self._weights, self._began = weights, self._clock()
        self._weight_done, self._weight_left = 0, sum(weights.values())

    def end_shard(self, key: str) -> None:
        self._weight_done += self._weights[key]
        self._weight_left -= self._weights[key]

    def add_bytes(self, amount: int) -> None:
        if not self._marks or self._clock() - self._marks[-1][0] >= 1:
            self._marks.append((self._clock(), self._bytes))
        while self._clock() - self._marks[0][0] > _RATE_WINDOW_S:
            self._marks.popleft()
        self._bytes += amount

    def phrases(self) -> list[str]:
        now, found = self._clock(), [f"{decimal(self._bytes)} downloaded"] * bool(self._bytes)
        for since, before in [mark for mark in list(self._marks) if 1 <= now - mark[0] <= _RATE_WINDOW_S][:1]:
            found.append(f"{decimal(int((self._bytes - before) / (now - since)))}/s")
        if self._weight_done and self._weight_left:
            found.append(_left((now - self._began) * self._weight_left / self._weight_done))
        return found


class Bars(Progress):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(20),
            _Figures(self._figures),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            get_time=clock,
            disable=not self._console.is_terminal,
        )
        self._clock, self._totals, self._said_at, self._lock = clock, _Totals(clock), clock(), threading.RLock()
        self._shards: rich.Task = self._add("shards", 0, "shards", visible=False)
        self._activities: dict[str, rich.Task] = {}
        """By shard, and under "" the one that is of none."""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def of_shard(self, key: str) -> Progress:
        return _ShardBar(self, key)

    def begin(self, activity: str, total: int, unit: Unit, shard: str = "") -> None:
        with self._lock:
            self._remove(shard)
            label, has_room = f"{shard} {activity}".strip(), len(self._activities) < _MOST_BARS
            is_shown = has_room and not (shard and not total)
            self._activities[shard] = self._add(label, total, unit, visible=is_shown, activity=activity)

    def advance(self, amount: int = 1, shard: str = "") -> None:
        with self._lock:
            if (task := self._activities.get(shard)) is None:
                return
            self._bars.advance(task.id, amount)
            if task.fields["activity"] == "download":
                self._totals.add_bytes(amount)
            if self._bars.disable and self._clock() - self._said_at >= _SILENCE_S:
                totals = ", ".join(self._totals.phrases())
                self.say(f"{task.description}: {self._figures(task)}{totals and f' (in all: {totals})'}")

    def begin_shards(self, weights: Mapping[str, int], unit: str = "shards") -> None:
        with self._lock:
            self._remove("")
            self._totals.expect(weights)
            self._bars.reset(self._shards.id, total=len(weights), visible=bool(weights), description=unit)
            self._shards.fields["unit"] = unit

    def end_shard(self, key: str, *, succeeded: bool) -> None:
        with self._lock:
            self._remove(key)
            self._totals.end_shard(key)
            self._bars.advance(self._shards.id)
            count, totals = f"{self._shards.completed:.0f}/{self._shards.total:.0f}", ", ".join(self._totals.phrases())
            if self._shards.total == 1 and self._shards.fields["unit"] != "shards":
                return
            self.say(f"[{count}] {key} {'done' if succeeded else 'FAILED'}{totals and f' ({totals})'}")

    def say(self, sentence: str) -> None:
        self._said_at = self._clock()
        self._console.print(printable(sentence))

    def _add(self, label: str, total: int, unit: str, *, visible: bool, activity: str = "") -> rich.Task:
        self._bars.add_task(label, total=total or None, visible=visible, unit=unit, activity=activity)
        return self._bars.tasks[-1]

    def _remove(self, shard: str) -> None:
        if task := self._activities.pop(shard, None):
            self._bars.remove_task(task.id)

    def _figures(self, task: rich.Task) -> str:
        if task is self._shards:
            return ", ".join([_amount(task), *self._totals.phrases()])
        rate = [f"{decimal(int(task.speed))}/s"] if task.speed and task.fields["unit"] == "bytes" else []
        return ", ".join([_amount(task), *rate, *([_left(task.time_remaining)] if task.time_remaining else [])])


@dataclass
class _ShardBar(Progress):
    bars: Bars
    key: str

    def begin(self, activity: str, total: int, unit: Unit) -> None:
        self.bars.begin(activity, total, unit, self.key)

    def advance(self, amount: int = 1) -> None:
        self.bars.advance(amount, self.key)

    def say(self, sentence: str) -> None:
        self.bars.say(sentence)
