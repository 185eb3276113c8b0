"""For a filter that matches nothing: the values that its columns do have."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from molmo_assets.catalog.columns import column_fields
from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.sql import AS_IF_CHOSEN, Filter
from molmo_assets.catalog.tables import EPISODES, SCOUTED
from molmo_assets.engine.job import Job
from molmo_assets.pipeline.selecting.columns import values_in

_SHOWN, _TEXTS_TRIED, _MOST_VALUES = 8, 5, 20_000
_NAMING = "object", "object_phrases", "receptacle"
"""A word that one of these lacks is often in another."""


def values_that_exist(job: Job) -> str:
    """Indented lines, from all that the home has scouted of the source."""
    where = Filter(sql := job.recipe.select.where or "true", column_fields(job.fingerprints.column_code))
    named = [name for name in (*EPISODES.names, *job.recipe.columns) if name in where.columns - AS_IF_CHOSEN.keys()]
    seen: dict[str, Counter[Any]] = defaultdict(Counter)
    spans: dict[str, tuple[float, float]] = {}
    lists = set()
    for shard in job.listed:
        if not len(table := PackageTable(job.paths.scouted_file(shard), SCOUTED).table):
            continue
        for name in dict.fromkeys((*named, *_NAMING)):
            for value in values_in(job, shard, table, name).values():
                if type(value) in (int, float):
                    least, most = spans.get(name, (value, value))
                    spans[name] = min(least, value), max(most, value)
                    continue
                lists.update([name] * isinstance(value, list))
                for each in value if isinstance(value, list) else [value]:
                    if each is not None and (each in seen[name] or len(seen[name]) < _MOST_VALUES):
                        seen[name][each] += 1
    texts = list(dict.fromkeys(each.replace("''", "'") for each in re.findall("'((?:[^']|'')*)'", sql)))
    lines = [line for text in texts[:_TEXTS_TRIED] for line in _in_place_of(text, named, seen, lists)]
    for name in named:
        if name in spans:
            lines.append(f"{name} is from {spans[name][0]:g} to {spans[name][1]:g}.")
        else:
            common = ", ".join(f"{_in_sql(value)} ({count:,})" for value, count in seen[name].most_common(_SHOWN))
            more = ", and others" if len(seen[name]) > _SHOWN else ""
            lines.append(f"{name} has {common or 'no value'}{more}.")
    return "".join(f"\n  {line}" for line in lines)


def _in_place_of(text: str, named: list[str], seen: dict[str, Counter[Any]], lists: set[str]) -> Iterator[str]:
    if any(text in seen[name] for name in named):
        return
    conditions = {}
    for name in reversed((*named, *_NAMING)):
        for value in (value for value in seen[name] if isinstance(value, str)):
            form = "list_contains({}, {})" if name in lists else "{} = {}"
            conditions[value.lower()] = form.format(name, _in_sql(value))
    if nearest := difflib.get_close_matches(text.lower().strip("%"), conditions, n=2, cutoff=0.7):
        yield f"For {_in_sql(text)}, did you mean {' or '.join(conditions[each] for each in nearest)}?"


def _in_sql(value: object) -> str:
    return "'{}'".format(value[:100].replace("'", "''")) if isinstance(value, str) else str(value).lower()
