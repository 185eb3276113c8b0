"""The ranges of the template's numbers. Nothing else in a data set tells degrees from radians."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import orjson

from molmo_assets.core.stats import Summary
from molmo_assets.formats.lerobot.like.template import Template

Range = tuple[float, float]
_SUSPECT_RATIO = 10


def read_ranges(folder: Path, template: Template) -> dict[tuple[str, str], Range]:
    """By feature and dimension, as far as its stats have them."""
    found: dict[tuple[str, str], Range] = {}
    with suppress(OSError, ValueError, TypeError, KeyError):
        stats = orjson.loads((folder / "meta/stats.json").read_bytes())
        for key, names in template.vectors.items():
            for name, low, high in (
                zip(names, stats[key]["min"], stats[key]["max"], strict=True) if key in stats else ()
            ):
                found[key, name] = float(low), float(high)
    return found


def as_text(ends: Range) -> str:
    return f"{ends[0]:.3g} to {ends[1]:.3g}"


def unit_warnings(folder: Path, template: Template, ours: Mapping[str, Summary]) -> Iterator[str]:
    """`ours` are by feature."""
    theirs = read_ranges(folder, template)
    for key, names in template.vectors.items():
        own = dict(zip(names, zip(ours[key].min.tolist(), ours[key].max.tolist(), strict=True), strict=True))
        odd = [
            f"{name} is {as_text(own[name])} here and {as_text(theirs[key, name])} there"
            for name in names
            if (key, name) in theirs and _are_far_apart(own[name], theirs[key, name])
        ]
        if odd:
            yield f"{key} may be in other units than in {folder}: {'; '.join(odd)}. Check the scales in `map`."


def _are_far_apart(*ranges: Range) -> bool:
    smaller, larger = sorted(max(map(abs, ends)) for ends in ranges)
    return smaller > 0 and larger > _SUSPECT_RATIO * smaller
