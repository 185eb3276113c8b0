"""Progress bars on stderr. Where that is not a terminal, there is a line for each shard instead."""

from typing import Self

from rich import progress as rich
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from molmo_assets.cli.output import printable
from molmo_assets.core.progress import Progress, Unit


class _Amount(rich.ProgressColumn):
    def render(self, task: rich.Task) -> Text:
        done, total, unit = int(task.completed), int(task.total or 0), task.fields["unit"]
        if unit == "bytes":
            return Text(f"{decimal(min(done, total))} of {decimal(total)}, {decimal(int(task.speed or 0))}/s")
        return Text(f"{done:,} of {total:,} {unit}" if total else f"{done:,} {unit}")


class Bars(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(),
            _Amount(),
            rich.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._shards = self._bars.add_task("shards", visible=False, unit="shards")
        self._activity = self._bars.add_task("", visible=False, unit="files")
        self._shards_done = self._shards_due = 0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def begin(self, activity: str, total: int, unit: Unit) -> None:
        self._bars.remove_task(self._activity)
        self._activity = self._bars.add_task(activity, total=total or None, unit=unit)

    def advance(self, amount: int = 1) -> None:
        self._bars.advance(self._activity, amount)

    def begin_shards(self, total: int) -> None:
        self._shards_done, self._shards_due = 0, total
        self._bars.reset(self._shards, total=total, visible=total > 0)

    def end_shard(self, key: str, *, succeeded: bool) -> None:
        self._shards_done += 1
        self._bars.advance(self._shards)
        self.say(f"[{self._shards_done}/{self._shards_due}] {key} {'done' if succeeded else 'FAILED'}")

    def say(self, sentence: str) -> None:
        self._console.print(printable(sentence))
