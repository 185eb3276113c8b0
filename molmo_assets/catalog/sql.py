"""SQL over the catalog, by DuckDB. It can reach no file but the tables, and no URL."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from molmo_assets.catalog.tables import EPISODES
from molmo_assets.core.errors import MolmoAssetsError, UsageError

MAX_FILTER_CHARACTERS = 100_000
_ROWS_AT_ONCE = 2048
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# Only a valid episode is ever chosen, and it is then downloaded. So a filter sees each as it would end up.
AS_IF_CHOSEN = {"valid": True, "downloaded": True, "reason": None, "detail": None, "depth_fault": None}


def connect(
    tables: Mapping[str, Path], limits: Mapping[str, str] | None = None, *, numbered: bool = False
) -> duckdb.DuckDBPyConnection:
    """`numbered` gives each table the column `file_row_number`."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, **(limits or {})})
    # DuckDB takes brackets and stars in a path for a pattern.
    patterns = {name: "".join(f"[{c}]" if c in "[*?" else c for c in str(path)) for name, path in tables.items()}
    for name, pattern in patterns.items():
        try:
            connection.read_parquet(pattern, hive_partitioning=False, file_row_number=numbered).create_view(name)
        except duckdb.Error:
            raise MolmoAssetsError(f"{tables[name]} is damaged. Run any recipe again, which rewrites it.") from None
    allowed = ", ".join("'" + str(path).replace("'", "''") + "'" for path in (*tables.values(), *patterns.values()))
    for setting in (f"allowed_paths = [{allowed}]", "enable_external_access = false", "lock_configuration = true"):
        connection.execute(f"SET {setting}").fetchall()
    return connection


@contextmanager
def explaining_sql(subject: str, tables: Mapping[str, Sequence[str]]) -> Iterator[None]:
    try:
        yield
    except duckdb.PermissionException:
        raise UsageError(f"{subject}: it may read only the catalog, and no other file or URL.") from None
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")
        is_about_names = isinstance(error, duckdb.BinderException | duckdb.CatalogException)
        columns = (f"Table {name} has: {', '.join(names)}." for name, names in tables.items())
        remedy = "\n".join(columns) if is_about_names else "Correct the SQL; text goes in 'single quotes'."
        raise UsageError(f"{subject}: {cause}.\n{remedy}") from None


@contextmanager
def connection_for(sql: str, tables: Mapping[str, Path]) -> Iterator[duckdb.DuckDBPyConnection]:
    """Refuses anything but one SELECT, and explains its errors."""
    with (
        connect(tables) as connection,
        explaining_sql("The query", {name: connection.view(name).columns for name in tables}),
    ):
        statements = connection.extract_statements(sql)
        if [each.type for each in statements] != [duckdb.StatementType.SELECT]:
            raise UsageError(
                "The query must be one SELECT, as in: SELECT count(*) FROM episodes. Give a PIVOT an IN list."
            )
        yield connection


@contextmanager
def answering(sql: str, tables: Mapping[str, Path]) -> Iterator[tuple[list[str], Iterator[tuple[Any, ...]]]]:
    """The names of the result's columns, and its rows as they come."""
    with connection_for(sql, tables) as connection:
        result = connection.execute(sql)
        names = [column[0] for column in result.description]
        first = result.fetchmany(_ROWS_AT_ONCE)  # Most errors show here, before anything is printed.

        def rows() -> Iterator[tuple[Any, ...]]:
            yield from first
            while more := result.fetchmany(_ROWS_AT_ONCE):
                yield from more

        yield names, rows()


class Filter:
    """`select.where`: a condition on one episode's own columns, so that each shard can be judged alone."""

    def __init__(self, where: str, more: Sequence[pa.Field] = ()) -> None:
        if len(where) > MAX_FILTER_CHARACTERS:
            raise UsageError(f"select.where: it is longer than {MAX_FILTER_CHARACTERS:,} characters. Shorten it.")
        self._connection, self._schema = connect({}), pa.schema([*EPISODES, *more])
        self.columns: set[str] = set()
        """The names that it mentions."""
        with explaining_sql("select.where", {"episodes": self._schema.names}):
            self._condition = duckdb.SQLExpression(where)
            self._refuse_what_is_not_in_the_row(where)
            kinds = self._connection.from_arrow(self._schema.empty_table()).select(self._condition).types
            self.matches(self._schema.empty_table())
        if [str(kind) for kind in kinds] != ["BOOLEAN"]:
            raise UsageError("select.where: it must be true or false for an episode, as in: object = 'mug'")

    def matches(self, episodes: pa.Table) -> set[str]:
        """The ids of those that meet it."""
        seen = episodes.select(self._schema.names)
        for name, value in AS_IF_CHOSEN.items():
            field = EPISODES.field(name)
            seen = seen.set_column(EPISODES.get_field_index(name), field, pa.array([value] * len(seen), field.type))
        with explaining_sql("select.where", {"episodes": self._schema.names}):
            found = self._connection.from_arrow(seen).filter(self._condition).select("episode_id").fetchall()
        return {episode_id for (episode_id,) in found}

    def _refuse_what_is_not_in_the_row(self, where: str) -> None:
        # Without the brackets, a last word that lacks its AND would pass for the result's name.
        self._connection.extract_statements(bracketed := f"SELECT (\n{where}\n)")
        ((tree,),) = self._connection.execute("SELECT json_serialize_sql(?)", [bracketed]).fetchall()
        nodes: list[dict[str, Any]] = []
        try:
            json.loads(tree, object_hook=nodes.append)
        except RecursionError:
            raise UsageError("select.where: it is nested too deeply. Simplify it.") from None
        self.columns = {name.lower() for node in nodes for name in node.get("column_names", ())}
        if any(node.get("class") in ("SUBQUERY", "WINDOW") for node in nodes):
            raise UsageError(
                "select.where: it sees one episode at a time, and can read no table, file or URL. "
                "Find the values with `molmo-assets query`, and write them in."
            )
        for name in _CLOCKS & self.columns:
            raise UsageError(f"select.where: {name} changes between runs. Write the value in.")
        if called := {str(node["function_name"]).lower() for node in nodes if "function_name" in node}:
            unsteady = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE stability <> 'CONSISTENT'"
            for name in called.intersection(name for (name,) in self._connection.execute(unsteady).fetchall()):
                raise UsageError(f"select.where: {name}() changes between runs. For a sample, use select.episodes.")
