"""The commands on the catalog: query, catalog scout and catalog save."""

import csv
import json
import sys
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import HomeOption, JsonOption, RecipeArgument
from molmo_assets.cli.output import counted, note, show, show_json, show_table
from molmo_assets.core.errors import UsageError

_ROWS_SHOWN = 1000

saved = typer.Typer(help="Scout once, for a whole team.", no_args_is_help=True, rich_markup_mode=None)


@saved.command()
def scout(recipe: RecipeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Scout all of a recipe's source, and fetch no video."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.demo.source import connect
    from molmo_assets.engine.job import Job
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.fetching.fetch import Context
    from molmo_assets.pipeline.fetching.snapshot import look_at_source
    from molmo_assets.pipeline.selecting.fair_sample import scout_everything
    from molmo_assets.pipeline.support import require_support
    from molmo_assets.recipe.reading import read_recipe

    require_support(settings := read_recipe(recipe))
    located, workers = Home.locate(home), settings.compute.workers if settings.compute.executor == "local" else None
    with connect(located, settings.source.repo) as hub, Bars() as bars, LocalExecutor(workers) as executor:
        job = look_at_source(located, settings, hub, Job.find(located, settings), keep=True)
        counts = scout_everything(Context(job, hub, executor, bars))
    if as_json:
        return show_json(counts)
    known = f"{counted(counts['packages'], 'package')} of {counted(counts['shards'], 'shard')}"
    show(f"Scouted {known}; {decimal(counts['bytes_fetched'])} fetched. `molmo-assets catalog save FILE` shares that.")


@saved.command()
def save(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A path, or a URL such as s3://team/molmobot.catalog.")],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write all that the home has scouted into one file, for a recipe's source.catalog."""
    from molmo_assets.io.home import Home
    from molmo_assets.io.storage import Location
    from molmo_assets.pipeline.selecting.saved import save_catalog

    counts = save_catalog(Home.locate(home), target := Location.of(file))
    if as_json:
        return show_json({"file": target.url, **counts})
    held = ", ".join(counted(counts[f"{noun}s"], noun) for noun in ("episode", "package", "shard"))
    show(f"Saved {held} in {target} ({decimal(counts['bytes'])}).")


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="A SELECT over the tables episodes and packages.")],
    home: HomeOption = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Its shards and its verdicts alone.")] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Ask the catalog a question in SQL."""
    from molmo_assets.catalog.sql import answering
    from molmo_assets.catalog.tables import is_from_an_earlier_release
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.catalog_reader import catalog_tables, find_recipe

    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    located = Home.locate(home)
    with catalog_tables(located, find_recipe(located, recipe, "--recipe") if recipe else None) as tables:
        if is_from_an_earlier_release(tables["episodes"]):
            note("warning: An earlier release wrote this catalog. It gains today's columns when a recipe is run.")
        with answering(sql, tables) as (names, rows):
            (_print_json if as_json else _print_csv if as_csv else _print_table)(names, rows)


def _print_json(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    import orjson

    def plain(value: Any) -> Any:
        return float(value) if isinstance(value, Decimal) else str(value)

    keys = [name if name not in names[:place] else f"{name}_{place}" for place, name in enumerate(names)]
    print("[", end="")
    for number, row in enumerate(rows):
        try:
            text = orjson.dumps(cells := dict(zip(keys, row, strict=True)), plain, orjson.OPT_NON_STR_KEYS).decode()
        except orjson.JSONEncodeError:  # As for integers past 64 bits.
            text = json.dumps(cells, default=plain, skipkeys=True)
        print(",\n " * bool(number) + text, end="")
    print("]")


def _print_csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    cells = (
        [json.dumps(cell, default=str) if isinstance(cell, list | dict | bool) else cell for cell in row]
        for row in rows
    )
    csv.writer(sys.stdout, lineterminator="\n").writerows(chain([names], cells))


def _print_table(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    def text(cell: Any) -> str:
        return "NULL" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell).replace("\n", "\\n")

    show_table(names, ([text(cell) for cell in row] for row in islice(rows, _ROWS_SHOWN)))
    if next(rows, None):
        note(f"These are the first {_ROWS_SHOWN:,} rows. --csv and --json give all.")
