"""What stages ask of the place where episode work runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

RESULTS_HELD_PER_WORKER = 32
"""How far workers may run ahead of one slow task."""


@dataclass(frozen=True)
class TaskFailure:
    """Stands for the result of a task that hung, or took its worker down, on each of two tries."""

    hung: bool
    cause: str
    killed: bool = False
    """Whether it was ended from outside, as when memory runs out or a node is lost. That says little about the task."""


class Executor(Protocol):
    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, timeout_s: float | None = None
    ) -> Iterator[Result | TaskFailure]:
        """Results in the order of the tasks, with a bounded number in flight.

        `function` must be importable. An exception that it raises is raised here, in the place of its result.
        `timeout_s` counts from when a worker takes the task. Maps may be nested.
        """
