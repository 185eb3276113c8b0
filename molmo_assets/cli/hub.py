"""The commands that talk to the hub alone: list and download."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import CamerasOption, JsonOption
from molmo_assets.cli.output import agrees, counted, note, show, show_json, show_table
from molmo_assets.core.errors import UsageError
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, RELEASE

if TYPE_CHECKING:
    from molmo_assets.sources.molmobot.manifest import Release

RepoOption = Annotated[str, typer.Option(metavar="OWNER/NAME", help="The data set repo.")]
RevisionOption = Annotated[str, typer.Option(metavar="REV", help="A branch, tag or commit.")]


def list_hub(repo: RepoOption = RELEASE, revision: RevisionOption = "main", as_json: JsonOption = False) -> None:
    """Show what the hub holds, for each config and split."""
    download(list_only=True, repo=repo, revision=revision, as_json=as_json)


def download(
    dest: Annotated[Path | None, typer.Argument(metavar="DEST", help="Gets <config>/part<k>/<split>/.")] = None,
    config: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A config; may be repeated.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every config.")] = False,
    part: Annotated[int | None, typer.Option(metavar="K", min=0, max=10**9, help="Only this part.")] = None,
    split: Annotated[str, typer.Option(metavar="NAME", help="train, val or all.")] = "all",
    max_part_shards: Annotated[
        int | None,
        typer.Option("--max_part_shards", "--max-part-shards", metavar="N", min=1, help="Each part's first N shards."),
    ] = None,
    cameras: CamerasOption = None,
    list_only: Annotated[bool, typer.Option("--list", help="Show the sizes, and download nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    repo: RepoOption = RELEASE,
    revision: RevisionOption = "main",
    as_json: JsonOption = False,
) -> None:
    """Download and unpack packages into a folder. Run it again to resume."""
    if config and everything:
        raise UsageError("Give --config or --all, not both.")
    if not list_only and (dest is None or not (config or everything)):
        raise UsageError("Give a folder, and --config NAME or --all. `molmo-assets list` shows the configs.")

    from molmo_assets.cli.bars import Bars
    from molmo_assets.io.hub.client import Hub
    from molmo_assets.sources.molmobot.bulk import BulkDownload, DownloadScope, summarize, wanted_packages
    from molmo_assets.sources.molmobot.download import require_free_disk
    from molmo_assets.sources.molmobot.manifest import Release

    hub = Hub(repo)
    release = Release(hub, hub.commit(revision))
    if remark := hub.offline_remark(release.commit):
        note(f"warning: {remark}")
    chosen = wanted_packages(
        release, DownloadScope(config or None, None if split == "all" else [split], part, max_part_shards)
    )
    if list_only or dest is None:
        return _show_listing(release, summarize(chosen), as_json)

    folder, wanted = dest.expanduser().absolute(), sum(map(len, chosen.values()))
    bulk = BulkDownload(release, chosen, folder, [name.removesuffix(DEPTH_SUFFIX) for name in cameras or ()] or None)
    size, inflated = (decimal(sum(getattr(p, name) for p in bulk.missing)) for name in ("size", "inflated_size"))
    note(f"{len(bulk.missing):,} of {counted(wanted, 'package')} to fetch: {size}, about {inflated} unpacked.")
    if changed := sum(bool(shard.download_log.earlier_uploads()) for shard in bulk.shards):
        note(f"{counted(changed, 'shard')} changed on the hub. Those houses are replaced, and need validating again.")
    failures = []
    if bulk.missing:
        require_free_disk(folder, bulk.missing, bulk.cameras)
        if not yes and not agrees("Download?", by_default=True):
            raise UsageError("Nothing was downloaded. Answer y, or pass -y.")
        with Bars() as bars:
            failures = bulk.run(bars)
    if not failures:
        bulk.require_cameras_to_exist()
    fetched, traffic = sum(len(s.fetched) for s in bulk.shards), sum(s.remote.bytes_read for s in bulk.shards)
    missing = len(bulk.missing) - fetched
    for failure in failures:
        note(f"error: {failure}")
    if as_json:
        counts = {"packages": wanted, "fetched": fetched, "missing": missing, "bytes_fetched": traffic}
        show_json({"folder": folder, "commit": release.commit, **counts, "failures": failures})
    else:
        ending = f"{missing:,} are MISSING: run it again" if missing else "none is missing"
        show(f"{folder}: fetched {counted(fetched, 'package')} ({decimal(traffic)}); {ending}.")
    if missing:
        raise typer.Exit(1)


def _show_listing(release: "Release", rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return show_json([row | {"commit": release.commit} for row in rows])
    sizes = ("bytes", "inflated_bytes", "largest_package_bytes")
    total: dict[str, Any] = {name: sum(row[name] for row in rows) for name in ("packages", "shards", *sizes[:2])}
    total |= {"config": "total", "split": "", "parts": "", sizes[2]: max((row[sizes[2]] for row in rows), default=0)}
    names = ("config", "split", "packages", "parts", "shards")
    show(f"{release.hub.repo} at {release.commit[:10]}")
    show_table(
        [*names, "compressed", "inflated", "largest package"],
        ([*(row[name] for name in names), *(decimal(row[name]) for name in sizes)] for row in (*rows, total)),
    )
