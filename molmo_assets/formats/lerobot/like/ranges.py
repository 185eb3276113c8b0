"""The ranges of the template's numbers. Nothing else in a data set tells degrees from radians."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import orjson

from molmo_assets.core.stats import Summary
from molmo_assets.formats.lerobot.like.mapping import FeatureMap, NumberSource
from molmo_assets.formats.lerobot.like.template import Template
from molmo_assets.transforms.dimensions import group_of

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


def unit_warnings(folder: Path, template: Template, filling: FeatureMap, ours: Mapping[str, Summary]) -> Iterator[str]:
    """`ours` are by feature. It goes by our move groups, since one joint may rightly stay near zero."""
    theirs = read_ranges(folder, template)
    for key, sources in filling.numbers.items():
        pairs: dict[str, list[tuple[Range, Range]]] = defaultdict(list)
        for (name, source), low, high in zip(sources.items(), ours[key].min, ours[key].max, strict=True):
            if isinstance(source, NumberSource) and (key, name) in theirs:
                pairs[group_of(source.name).partition("/")[2]].append(((low, high), theirs[key, name]))
        for group, own in pairs.items():
            here, there = ((min(map(min, side)), max(map(max, side))) for side in zip(*own, strict=True))
            smaller, larger = sorted(max(map(abs, ends)) for ends in (here, there))
            if smaller and larger > _SUSPECT_RATIO * smaller:
                yield (
                    f"{key} may be in other units: our {group} gives {as_text(here)}, where {folder} has "
                    f"{as_text(there)}. Check its `scale` in `map`."
                )
