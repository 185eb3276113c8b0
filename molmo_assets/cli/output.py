"""Results go to stdout; progress, warnings and errors to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from molmo_assets.core.errors import MolmoAssetsError


def printable(text: object) -> str:
    """Names and sentences come from data files, which must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str), flush=True)


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [
        list(heads),
        *([f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def note(sentence: str) -> None:
    print(printable(sentence), file=sys.stderr, flush=True)


def warn(sentences: Iterable[str], most: int = 20) -> None:
    sentences = list(sentences)
    for sentence in sentences[:most]:
        note(f"warning: {sentence}")
    if len(sentences) > most:
        note(f"warning: and {len(sentences) - most} more; --json lists them all.")


def agrees(question: str, *, by_default: bool) -> bool:
    """Where nobody can answer, it is no."""
    print(f"{question} [{'Y/n' if by_default else 'y/N'}] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    return bool(answer) and answer.strip().lower() in ("y", "yes", *[""] * by_default)


def fail(error: MolmoAssetsError, *, as_json: bool) -> NoReturn:
    note(f"error: {error}")
    if as_json:
        show_json({"error": str(error)})
    sys.exit(error.exit_status)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
