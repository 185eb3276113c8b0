"""One version of a catalog, ready to be filtered, counted and paged through."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache, reduce
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from molmo_assets.browser import overview
from molmo_assets.browser.filters import Clause, Parameters, clauses_of, literal, quoted, require_column
from molmo_assets.browser.overview import Facet, Histogram, Mask
from molmo_assets.catalog.sql import connect, explaining_sql
from molmo_assets.catalog.tables import is_from_an_earlier_release
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.viewer.finding import Record

ROW = "file_row_number"
PATIENCE_S = 20.0
_THREADS = 4
_LIMITS = {"memory_limit": "400MB", "temp_directory": "", "threads": str(_THREADS)}
_ON_A_CARD = "episode_id instruction valid reason success steps fps robot downloaded object receptacle"
_MASKS_KEPT = 24

Place = tuple[str, str, str, int, int]
"""Source, config, split, shard and part."""


class CatalogIndex:
    def __init__(self, tables: Mapping[str, Path]) -> None:
        self._connection = connect(tables, _LIMITS, numbered=True)
        self.is_outdated = is_from_an_earlier_release(tables["episodes"])
        self._mask = lru_cache(_MASKS_KEPT)(self._matching)

        def cells(name: str) -> pa.ChunkedArray:
            with pq.ParquetFile(tables["episodes"], read_dictionary=[name], page_checksum_verification=True) as file:
                return file.read([name], use_threads=False)[name]

        try:
            self.schema = pq.read_schema(tables["episodes"])
            self.count: int = pq.read_metadata(tables["episodes"]).num_rows
            counted = overview.counted_columns(self.schema) if self.count else []
            with ThreadPoolExecutor(_THREADS) as pool:
                facets = pool.map(lambda name: Facet.of(name, cells(name)), counted)
                histograms = pool.map(
                    lambda name: Histogram.of(name, cells(name)), overview.measured_columns(self.schema)
                )
                self.facets = dict(zip(counted, facets, strict=True))
                self._histograms = list(filter(None, histograms))
        except (pa.ArrowException, OSError):
            raise MolmoAssetsError(
                f"{tables['episodes']} is damaged. Run any recipe again, which rewrites it."
            ) from None
        self._shown = list(filter(overview.is_worth_showing, self.facets.values()))

    def clauses(self, parameters: Parameters) -> list[Clause]:
        return clauses_of(parameters, self.schema, self._is_condition)

    def mask(self, clauses: Sequence[Clause]) -> Mask | None:
        """None for no filter."""
        return reduce(np.logical_and, (self._mask(each.sql) for each in clauses)) if clauses else None

    def overview(self, clauses: Sequence[Clause], parameters: Parameters) -> dict[str, Any]:
        """A column is counted without its own clause, so that its other values can be added."""
        matching = self.mask(clauses)

        def others(column: str) -> Mask | None:
            rest = [each for each in clauses if each.column != column]
            return matching if len(rest) == len(clauses) else self.mask(rest)

        def chosen(column: str) -> list[str]:
            return [value for name, value in parameters if name == f"is.{column}"]

        return {
            "total": self.count,
            "isOutdated": self.is_outdated,
            "matching": self.count if matching is None else int(np.count_nonzero(matching)),
            "facets": [each.report(others(each.column), chosen(each.column)) for each in self._shown],
            "histograms": [each.report(others(each.column)) for each in self._histograms],
        }

    def cards(self, mask: Mask | None, sort: str, start: int, count: int) -> list[Record]:
        """`sort` is a column, with a minus to descend. By default, those that have pictures come first."""
        column = require_column(sort.removeprefix("-") or "downloaded", self.schema)
        rows = self._sorted_rows(mask, sort, start, count) if sort else self._usual_rows(mask)[start:][:count].tolist()
        wanted = ", ".join(map(quoted, dict.fromkeys([ROW, *_ON_A_CARD.split(), column])))
        found = self._records(f"SELECT {wanted} FROM episodes WHERE {ROW} IN ({', '.join(map(str, rows or [-1]))})")
        return sorted(found, key=lambda card: rows.index(card[ROW]))

    def row(self, number: int) -> Record | None:
        return next(iter(self._records(f"SELECT * FROM episodes WHERE {ROW} = {number}")), None)

    def rows_of(self, episode_id: str) -> list[Record]:
        """Several sources can each have an episode of that id."""
        numbers = np.flatnonzero(self._matching(f"episode_id = {literal(episode_id)}"))
        return list(filter(None, map(self.row, numbers.tolist())))

    def ids(self, mask: Mask | None) -> list[str]:
        with self._querying() as cursor:
            cursor.execute(f"SELECT episode_id FROM {_among(cursor, mask)} ORDER BY {ROW}")
            return list(cursor.fetchnumpy()["episode_id"])

    def mask_of_ids(self, ids: Iterable[str]) -> Mask:
        with self._querying() as cursor:
            cursor.register("listed", pa.table({"episode_id": pa.array(ids, pa.string())}))
            rows = cursor.execute(f"SELECT {ROW} FROM episodes SEMI JOIN listed USING (episode_id)").fetchnumpy()[ROW]
        return np.isin(np.arange(self.count), rows)

    def places(self, mask: Mask | None) -> dict[Place, int]:
        """How many episodes each has."""
        with self._querying() as cursor:
            among = _among(cursor, mask)
            cursor.execute(f"SELECT source, config, split, shard_id, part, count(*) FROM {among} GROUP BY ALL")
            return {row[:-1]: row[-1] for row in cursor.fetchall()}

    @cached_property
    def names(self) -> list[tuple[str, str, int]]:
        """`object` or `phrase`, the name, and how many episodes have it. The commonest come first."""
        every = "SELECT 'object' AS kind, object AS name FROM episodes"
        if "object_phrases" in self.schema.names:
            every += " UNION ALL SELECT 'phrase', unnest(object_phrases) FROM episodes"
        with self._querying() as cursor:
            counted = f"SELECT kind, name, count(*) FROM ({every}) WHERE name <> '' GROUP BY ALL ORDER BY 1, 3 DESC, 2"
            return cursor.execute(counted).fetchall()

    def _usual_rows(self, mask: Mask | None) -> NDArray[np.intp]:
        facet = self.facets.get("downloaded")
        is_first = facet.codes == facet.values.index("true") if facet else np.zeros(0, bool)
        return np.concatenate([np.flatnonzero(each if mask is None else each & mask) for each in (is_first, ~is_first)])

    def _sorted_rows(self, mask: Mask | None, sort: str, start: int, count: int) -> list[int]:
        order = f"{quoted(sort.removeprefix('-'))} {'DESC' if sort.startswith('-') else 'ASC'} NULLS LAST, {ROW}"
        with self._querying() as cursor:
            cursor.execute(f"SELECT {ROW} FROM {_among(cursor, mask)} ORDER BY {order} LIMIT {count} OFFSET {start}")
            return [row for (row,) in cursor.fetchall()]

    def _records(self, sql: str) -> list[Record]:
        with self._querying() as cursor:
            names = [column[0] for column in cursor.execute(sql).description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def _matching(self, sql: str) -> Mask:
        with self._querying() as cursor:
            episodes, condition = cursor.view("episodes"), _condition(sql)
            if not _is_boolean(episodes, condition):
                raise UsageError("The filter must be true or false for an episode, as in: object = 'mug'")
            mask = np.zeros(self.count, bool)
            # A catalog that has just been replaced may be longer. That answer is thrown away.
            rows = np.asarray(episodes.filter(condition).select(ROW).fetchnumpy()[ROW])
            mask[rows[rows < self.count]] = True
            return mask

    def _is_condition(self, text: str) -> bool:
        with self._connection.cursor() as cursor:
            try:
                return _is_boolean(cursor.view("episodes"), _condition(text))
            except duckdb.Error:
                return False

    @contextmanager
    def _querying(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._connection.cursor() as cursor, explaining_sql("The filter", {"episodes": self.schema.names}):
            (alarm := threading.Timer(PATIENCE_S, cursor.interrupt)).start()
            try:
                yield cursor
            except (duckdb.InterruptException, duckdb.OutOfMemoryException):
                raise UsageError(
                    f"The filter needs more than {PATIENCE_S:g} s or {_LIMITS['memory_limit']}. "
                    "Simplify it, or ask `molmo-assets query`."
                ) from None
            finally:
                alarm.cancel()


def _among(cursor: duckdb.DuckDBPyConnection, mask: Mask | None) -> str:
    if mask is None:
        return "episodes"
    cursor.register("matching", pa.table({ROW: np.flatnonzero(mask)}))
    return f"episodes SEMI JOIN matching USING ({ROW})"


def _condition(sql: str) -> duckdb.Expression:
    """Bare, a last word would pass for a name. In brackets alone, text could close them and go on."""
    duckdb.SQLExpression(sql)
    return duckdb.SQLExpression(f"(\n{sql}\n)")


def _is_boolean(episodes: duckdb.DuckDBPyRelation, condition: duckdb.Expression) -> bool:
    return [str(kind) for kind in episodes.select(condition).types] == ["BOOLEAN"]
