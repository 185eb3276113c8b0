"""Tables for Dagster's markdown metadata. Text from the data stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import numpy as np

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Bare addresses become links after escapes are undone, so an invisible joiner has to break them.
_ADDRESS = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?=@)", re.IGNORECASE)
_JOINER = "\u2060"
_TABLE_SYNTAX = {"|": "&#124;", "\\": "&#92;"}

_MOST_BINS = 12
_BAR_CELLS = 28
_RANGE_COLUMNS = ("min", "q01", "mean", "q99", "max")


def as_text(value: object) -> str:
    """One line that reads as `value` does, and makes no link, image, HTML or table cell."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(value).split()))
    return _PUNCTUATION.sub(lambda mark: _TABLE_SYNTAX.get(mark[0], f"\\{mark[0]}"), _ADDRESS.sub(_JOINER, line))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Escapes every cell. None is an empty one."""
    return markdown_table([as_text(head) for head in heads], ([_cell(value) for value in row] for row in rows))


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """For cells that are markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["-"] * len(heads), *rows))


def length_histogram(steps: Iterable[int | None], unit: str = "steps") -> str:
    """Episodes by length, leaving out unknown ones. It is short enough for Dagster to show without a click."""
    lengths = np.fromiter((length for length in steps if length is not None), np.int64)
    if not lengths.size:
        return "No episodes."
    least, most = int(lengths.min()), int(lengths.max())
    round_widths = (digit * 10**power for power in count() for digit in (1, 2, 5))
    width = next(width for width in round_widths if most // width - least // width < _MOST_BINS)
    counts = np.bincount(lengths // width - least // width).tolist()
    rows = []
    for start, episodes in zip(count(least // width * width, width), counts, strict=False):
        label = f"{start} to {start + width - 1}" if width > 1 else str(start)
        rows.append([label, f"{episodes:,}", _bar(episodes / max(counts))])
    return markdown_table([unit, "episodes", ""], rows)


def action_ranges(names: Sequence[str], stats: Mapping[str, Sequence[float]]) -> str:
    """From a group's `action_names` and `stats["action"]` in export.json."""
    return table(["action", *_RANGE_COLUMNS], zip(names, *(stats[column] for column in _RANGE_COLUMNS), strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else as_text(value)


def _bar(share: float) -> str:
    """Even the rarest length gets a sliver."""
    return "█" * round(share * _BAR_CELLS) or "▏" * (share > 0)
