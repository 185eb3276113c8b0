"""The commands that only ask: plan and query."""

import csv
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import HomeOption, JsonOption, RecipeArgument
from molmo_assets.cli.output import counted, note, show, show_json, show_table, warn
from molmo_assets.core.errors import UsageError

if TYPE_CHECKING:
    from molmo_assets.recipe.settings import Select

_ROWS_SHOWN = 1000


def plan(recipe: RecipeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what a run would fetch, convert and skip, and why. No shard is read."""
    from molmo_assets.demo.source import connect
    from molmo_assets.engine.job import Job
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.fetching.snapshot import look_at_source
    from molmo_assets.pipeline.inspecting.dry_run import dry_run
    from molmo_assets.pipeline.support import require_support
    from molmo_assets.recipe.reading import read_recipe

    require_support(settings := read_recipe(recipe))
    with tempfile.TemporaryDirectory() as scratch:
        located = Home.locate(home)
        located = located if located.state.exists() else Home(Path(scratch))
        with connect(located, settings.source.repo) as hub:
            outlook = dry_run(look_at_source(located, settings, hub, Job.find(located, settings), keep=False))
    warn(outlook["warnings"])
    show_json(outlook) if as_json else _show_plan(outlook, select=settings.select)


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


def _show_plan(outlook: dict[str, Any], *, select: "Select") -> None:
    has_quota = bool(select.episodes) and not select.balance
    commit = f" at {outlook['commit'][:10]}" if outlook["commit"] else ""
    show(f"{outlook['recipe']} ({outlook['source']}{commit})")
    if outlook["packages_to_scout"]:
        least, most = map(decimal, outlook["bytes_to_scout"])
        packages = counted(outlook["packages_to_scout"], "package")
        show(
            f"  scout     {'at least ' * has_quota}{'at most ' * bool(select.from_)}{packages}: {least} to {most}",
            f"            those that match are then fetched: {'about' if has_quota else 'at most'} "
            f"{decimal(outlook['bytes_unscouted'])} in all",
        )
    show(f"  fetch     {counted(outlook['packages_to_fetch'], 'package')}, {decimal(outlook['bytes_to_fetch'])}")
    causes = Counter((each["why"], ", ".join(each["stages"])) for each in outlook["shards"] if each["stages"])
    show(*(f"  work      {counted(count, 'shard')}, as {why}: {stages}" for (why, stages), count in causes.items()))
    show(
        f"  skip      {counted(outlook['shards_skipped'], 'shard')}: up to date{' or not drawn on' * select.has_picks}"
    )
    show(*(f"  export    {each['name']}: {each['why_not'] or 'up to date'}" for each in outlook["exports"]))
    if outlook["episodes_known"]:
        failed = "" if (share := outlook["failed_share"]) is None else f", {share:.0%} of which failed their task"
        show(f"  episodes  {outlook['episodes_known']:,} known to be chosen{failed}")
        if select.holdout:
            show(f"  held out  {outlook['held_out']:,} of those, as far as they are scouted")
    if outlook["left_out"]:
        show(f"  left out  {', '.join(f'{count:,} by {why}' for why, count in outlook['left_out'].items())}")
    show(
        f"  disk      up to {decimal(outlook['peak_disk_bytes'])} of raw files at once, and the exports",
        f"  hub       about {counted(outlook['hub_requests'], 'request')} against its rate limit",
    )
