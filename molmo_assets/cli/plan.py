"""`plan`: what a run would do, and what that would take."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import HomeOption, JsonOption, RecipeArgument
from molmo_assets.cli.output import counted, show, show_json, warn

if TYPE_CHECKING:
    from molmo_assets.recipe.settings import Select

_SampleOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Scout N packages and convert a few episodes, which narrows the ranges."),
]


def plan(
    recipe: RecipeArgument, home: HomeOption = None, sample: _SampleOption = None, as_json: JsonOption = False
) -> None:
    """Show what a run would do and why, with its bytes, sizes and time. No shard is read without --sample."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.demo.source import connect
    from molmo_assets.engine.job import Job
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.fetching.fetch import Context
    from molmo_assets.pipeline.fetching.snapshot import look_at_source
    from molmo_assets.pipeline.inspecting.dry_run import dry_run
    from molmo_assets.pipeline.selecting.saved import SavedCatalog
    from molmo_assets.pipeline.support import require_support
    from molmo_assets.recipe.reading import read_recipe

    require_support(settings := read_recipe(recipe))
    with tempfile.TemporaryDirectory() as scratch:
        named, trial = Home.locate(home), None
        located = named if sample or named.state.exists() else Home(Path(scratch))
        with connect(located, settings.source.repo) as hub:
            job = look_at_source(located, settings, hub, Job.find(located, settings), keep=False)
            if sample:
                from molmo_assets.pipeline.forecasting.trial import try_a_sample

                with (
                    Bars() as bars,
                    LocalExecutor(
                        settings.compute.workers if settings.compute.executor == "local" else None
                    ) as executor,
                ):
                    trial = try_a_sample(Context(job, hub, executor, bars), sample)
            outlook = dry_run(job, SavedCatalog(job), trial.rates if trial else None, named.root)
    if trial:
        outlook |= {"sample": trial.summary, "warnings": outlook["warnings"] + trial.warnings}
    warn(outlook["warnings"])
    show_json(outlook) if as_json else _show_plan(outlook, select=settings.select)


def _span(bounds: Sequence[int], text: Callable[[int], str] = decimal) -> str:
    return " to ".join(dict.fromkeys(map(text, bounds)))


def _duration(seconds: int) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, length = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{round(seconds / length):,} {name}"


def _show_plan(outlook: dict[str, Any], *, select: "Select") -> None:
    has_quota = bool(select.episodes) and not select.balance
    commit = f" at {outlook['commit'][:10]}" if outlook["commit"] else ""
    show(f"{outlook['recipe']} ({outlook['source']}{commit})")
    if sample := outlook.get("sample"):
        least, most = sample["share_of_packages"]
        show(
            f"  sample    {sample['matching_episodes']:,} of {counted(sample['episodes'], 'episode')} fit, in "
            f"{sample['matching_packages']:,} of {counted(sample['packages'], 'package')}: "
            f"{least:.0%} to {most:.0%} of all packages"
        )
    if unscouted := outlook["packages_to_scout"]:
        bound = "at least " * has_quota + "at most " * bool(select.from_)
        show(
            f"  scout     {bound}{counted(unscouted, 'package')}, {_span(outlook['bytes_to_scout'])}; "
            "those that match are then fetched"
        )
    if outlook["packages_to_fetch"] or not unscouted:
        show(f"  fetch     {counted(outlook['packages_to_fetch'], 'package')}, {decimal(outlook['bytes_to_fetch'])}")
    causes = Counter((each["why"], ", ".join(each["stages"])) for each in outlook["shards"] if each["stages"])
    show(*(f"  work      {counted(count, 'shard')}, as {why}: {stages}" for (why, stages), count in causes.items()))
    show(
        f"  skip      {counted(outlook['shards_skipped'], 'shard')}: up to date{' or not drawn on' * select.has_picks}"
    )
    for each in outlook["exports"]:
        show(f"  export    {each['name']}: {_span(each['bytes'])}; {each['why_not'] or 'up to date'}")
    if outlook["episodes_known"]:
        failed = "" if (share := outlook["failed_share"]) is None else f", {share:.0%} of which failed their task"
        show(f"  episodes  {outlook['episodes_known']:,} known to be chosen{failed}")
        if select.holdout:
            show(f"  held out  {outlook['held_out']:,} of those, as far as they are scouted")
    if outlook["left_out"]:
        show(f"  left out  {', '.join(f'{count:,} by {why}' for why, count in outlook['left_out'].items())}")
    _show_costs(outlook)


def _show_costs(outlook: dict[str, Any]) -> None:
    ranges, count = outlook["ranges"], "{:,}".format
    link = (
        f"{'a measured' if outlook['is_link_measured'] else 'an assumed'} {_span(outlook['link_bytes_per_s'])} a second"
    )
    if outlook["commit"]:
        show(
            f"  download  {_span(ranges['bytes'])} in all",
            f"  requests  {_span(ranges['hub_requests'], count)} against the hub's rate limit, "
            f"and {_span(ranges['range_requests'], count)} for ranges",
        )
    for disk in outlook["disks"]:
        show(f"  disk      {_span(disk['bytes'])} more in {disk['folder']}, which has {decimal(disk['free'])} free")
    if outlook["peak_disk_bytes"] and outlook["is_exact"]:
        show(f"            up to {decimal(outlook['peak_disk_bytes'])} of raw files at once")
    workers = counted(outlook["workers"], "worker")
    show(
        f"  time      {_span(ranges['seconds'], _duration)}, with {workers}{f' and {link}' * bool(ranges['bytes'][1])}"
    )
    if "sample" not in outlook and (outlook["work"] or outlook["packages_to_scout"]):
        show("`--sample 100` scouts 100 packages and converts a few episodes, which narrows these ranges.")
