"""The filter in a page's address, as SQL. The overview, the grid and a copied recipe all use this one translation."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from molmo_assets.catalog.sql import MAX_FILTER_CHARACTERS, connect
from molmo_assets.core.errors import UsageError, suggest

Parameters = Sequence[tuple[str, str]]
"""`is.COLUMN=VALUE`, `in.COLUMN=LOW..HIGH`, `phrase=TEXT` and `q=SQL or words`. Others are not the filter's."""

_LOOKS_LIKE_SQL = re.compile(r"[=<>(;]|(?<!\w)'|\b(AND|OR|NOT|IS|IN|I?LIKE|BETWEEN|SELECT)\b|(?i:\bis (not )?null\b)")
_EPISODE_ID = re.compile(r"[0-9a-f]{8,16}")


@dataclass(frozen=True)
class Clause:
    sql: str
    column: str | None = None
    """The part of the overview that set it."""
    is_words: bool = False


def clauses_of(parameters: Parameters, schema: pa.Schema, is_condition: Callable[[str], bool]) -> list[Clause]:
    """Values of one column are alternatives, and so are objects and phrases. All clauses must hold."""
    alternatives: dict[str, list[str]] = {}
    for column, values in _grouped(parameters, "is.", schema).items():
        alternatives[column] = list(_equal_to(schema.field(column), values))
    for column, ranges in _grouped(parameters, "in.", schema).items():
        alternatives.setdefault(column, []).extend(_within(column, each) for each in ranges)
    for phrase in (value for name, value in parameters if name == "phrase"):
        alternatives.setdefault("object", []).append(f"list_contains(object_phrases, {literal(phrase)})")
    clauses = [Clause(" OR ".join(each), column) for column, each in alternatives.items()]
    if typed := dict(parameters).get("q", "").strip():
        if len(typed) > MAX_FILTER_CHARACTERS:
            raise UsageError(f"The filter is longer than {MAX_FILTER_CHARACTERS:,} characters. Shorten it.")
        clauses.append(Clause(typed) if _LOOKS_LIKE_SQL.search(typed) or is_condition(typed) else _words(typed))
    return clauses


def all_of(clauses: Sequence[Clause]) -> str:
    def bracketed(sql: str) -> str:
        if "--" in sql:  # A comment would swallow the bracket.
            return f"({sql}\n)"
        return f"({sql})" if re.search(r"\bor\b", sql, re.IGNORECASE) else sql

    return clauses[0].sql if len(clauses) == 1 else " AND ".join(bracketed(each.sql) for each in clauses)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def quoted(column: str) -> str:
    """Only where it must be, so that a recipe reads as if it were typed."""
    is_plain = column.isidentifier() and column.lower() not in _keywords()
    return column if is_plain else '"' + column.replace('"', '""') + '"'


@cache
def _keywords() -> set[str]:
    with connect({}) as connection:
        rows = connection.sql("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'")
        return {name for (name,) in rows.fetchall()}


def require_column(name: str, schema: pa.Schema) -> str:
    if name not in schema.names:
        raise UsageError(f"The catalog has no column '{name}'. {suggest(name, schema.names)}")
    return name


def _grouped(parameters: Parameters, prefix: str, schema: pa.Schema) -> Mapping[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, value in parameters:
        if name.startswith(prefix):
            groups.setdefault(require_column(name.removeprefix(prefix), schema), []).append(value)
    return groups


def _equal_to(field: pa.Field, values: Sequence[str]) -> Iterator[str]:
    """An empty value stands for null."""
    name, given = quoted(field.name), [value for value in values if value]
    if "" in values:
        yield f"coalesce({name}, '') = ''" if pa.types.is_string(field.type) else f"{name} IS NULL"
    if pa.types.is_boolean(field.type):
        for value in given:
            if value not in ("true", "false"):
                raise UsageError(f"{field.name} is true or false, and never '{value}'. Remove it from the filter.")
            yield name if value == "true" else f"NOT {name}"
    elif given:
        yield f"{name} = {literal(given[0])}" if len(given) == 1 else f"{name} IN ({', '.join(map(literal, given))})"


def _within(column: str, text: str) -> str:
    """From the low end up to, but without, the high one. Either may be left out."""
    try:
        low, high = (float(each) if each else None for each in text.split(".."))
        if not all(math.isfinite(each or 0) for each in (low, high)):
            raise ValueError
    except ValueError:
        raise UsageError(f"{column}: '{text}' is no range. Write LOW..HIGH, as in 50..100.") from None
    name = quoted(column)
    ends = [f"{name} {sign} {end!r}".removesuffix(".0") for sign, end in ((">=", low), ("<", high)) if end is not None]
    return " AND ".join(ends) or f"{name} IS NOT NULL"


def _words(typed: str) -> Clause:
    if _EPISODE_ID.fullmatch(text := typed.lower()):
        return Clause(f"starts_with(episode_id, '{text}')")
    words = sorted(
        dict.fromkeys(re.sub('["“”]', " ", typed).split()), key=len, reverse=True
    )  # Long ones rule out most.
    # In any letter case, and literally. It is quicker than ILIKE, and needs no escapes.
    matches = (f"regexp_matches(instruction, {literal(word)}, 'il')" for word in words)
    return Clause(" AND ".join(matches) or "true", is_words=True)
