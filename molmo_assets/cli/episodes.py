"""The command for one episode: show."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from molmo_assets.cli import output
from molmo_assets.cli.options import HomeOption, JsonOption, absolute
from molmo_assets.core.errors import UsageError
from molmo_assets.io.files import write_bytes
from molmo_assets.io.home import Home

EpisodeArgument = Annotated[
    str | None, typer.Argument(metavar="EPISODE", help="An episode_id or its start, or a sample's key or member name.")
]


def show(
    episode: EpisodeArgument = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="An export's data set, for --index.")] = None,
    index: Annotated[
        int | None, typer.Option(metavar="N", help="A sample's number in --export; in LeRobot, an episode's.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: ./episode-<id>.html]")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Whose source, if several have that id.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one episode as a web page: cameras, depth, plots, verdict and lineage."""
    from molmo_assets.viewer.episode_report import report_on
    from molmo_assets.viewer.page import page_html
    from molmo_assets.viewer.samples import DataSet, report_on_sample

    if out and absolute(out).is_dir():
        raise UsageError(f"{out} is a folder. Give --out a file name, such as {out / 'episode.html'}.")
    if export and index is not None and episode is None:
        data_set = DataSet.open(absolute(export))
        split = data_set.split
        if len(split.parents) > 3 and split.parents[2].name == "exports" and not home:
            home, recipe = split.parents[3], recipe or split.parents[1].name
        report = report_on_sample(Home.locate(home), data_set, index, recipe)
    elif episode is None or export or index is not None:
        raise UsageError("Give either an EPISODE, or --export DIR with --index N.")
    else:
        report = report_on(Home.locate(home), episode, recipe)
    row, page = report.row, page_html(report)
    target = absolute(out or Path(f"episode-{row['episode_id']}.html"))
    write_bytes(target, page)
    output.warn(report.warnings)
    if as_json:
        verdict = {name: row[name] for name in ("episode_id", "instruction", "valid", "reason", "detail")}
        written = {"page": target, "bytes": len(page)} | ({"sample": asdict(report.sample)} if report.sample else {})
        return output.show_json(verdict | written | {"lineage": asdict(report.lineage), "warnings": report.warnings})
    reason = f" ({row['reason']}): {row['detail']}" if row["reason"] else "."
    output.show(f"Episode {row['episode_id']} is {report.verdict}{reason}", f"Wrote {target} ({decimal(len(page))}).")
