"""The commands that work on a home: demo, run, status, ui and forget."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import HomeOption, JsonOption, PortOption, RecipeArgument
from molmo_assets.cli.output import agrees, counted, note, show, show_json, warn
from molmo_assets.cli.startup import import_dagster, making_lasting_objects
from molmo_assets.core.errors import UsageError

if TYPE_CHECKING:
    from molmo_assets.io.home import Home

_SYNTHETIC = "This demo runs on a small synthetic sample, generated here. It has MolmoBot-data's layout, not its data."


def demo(
    home: HomeOption = None,
    no_ui: Annotated[bool, typer.Option("--no-ui", help="Stop when the work is done.")] = False,
    port: PortOption = 3000,
    as_json: JsonOption = False,
) -> None:
    """Run the whole job on a generated sample, then open the UI."""
    import_dagster()
    from molmo_assets.browser.address import listen_beside_ui
    from molmo_assets.cli.bars import Bars
    from molmo_assets.defs.server import require_free_port
    from molmo_assets.demo.source import DEMO_RECIPE, ensure_sample
    from molmo_assets.io.home import Home
    from molmo_assets.recipe.reading import read_recipe
    from molmo_assets.recipe.registry import registered_recipes

    located, recipe = Home.locate(home), read_recipe(DEMO_RECIPE)
    for other in registered_recipes(located).recipes:
        if other.name == recipe.name and other.source.repo != recipe.source.repo:
            raise UsageError(f"{other.label} is your own recipe named '{recipe.name}'. Give the demo another --home.")
    if not no_ui:
        require_free_port(port)
        listen_beside_ui(located, port).close()  # The run records links to it.
    note(_SYNTHETIC)
    with Bars() as bars:
        ensure_sample(located, bars)
    _run(DEMO_RECIPE, located, as_json, {"synthetic": True})
    if not no_ui:
        ui(home, port)


def run(recipe: RecipeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Bring a recipe up to date. Finished work is never redone."""
    from molmo_assets.io.home import Home

    _run(recipe, Home.locate(home), as_json, {})


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show where each recipe of the home stands."""
    with making_lasting_objects():
        from molmo_assets.io.home import Home
        from molmo_assets.pipeline.inspecting.status import abandoned_recipes, recipe_status
        from molmo_assets.recipe.registry import current_recipes

        located = Home.locate(home)
        registered = current_recipes(located)
        statuses = [recipe_status(located, recipe, looks_at_folder=True) for recipe in registered.recipes]
        abandoned = abandoned_recipes(located, [*(each.name for each in registered.recipes), *registered.broken])
    warn(registered.problems)
    warn(f"Recipe {name} is gone, but holds files. `molmo-assets forget {name}` frees them." for name in abandoned)
    if as_json:
        others = {"broken_recipes": registered.problems, "abandoned_recipes": abandoned}
        return show_json({"home": located.root, "recipes": statuses} | others)
    if not statuses and not registered.broken:
        show(f"{located.root} has no recipes. Start with `molmo-assets demo` or `molmo-assets run RECIPE`.")
    for each in statuses:
        _show_status(each)
        show(*(f"  failed    {f['shard']} at {f['stage']}: {f['error']}" for f in each.get("failures", ())))


def ui(home: HomeOption = None, port: PortOption = 3000) -> None:
    """Serve the Dagster UI and the data browser for the home, until Ctrl-C."""
    import_dagster()
    from molmo_assets.browser.address import listen_beside_ui
    from molmo_assets.browser.server import serving
    from molmo_assets.defs.server import require_free_port, serve_ui
    from molmo_assets.demo.source import connect
    from molmo_assets.io.home import Home

    def announce(url: str) -> None:
        note(f"The Dagster UI is at {url}/asset-groups (Ctrl-C stops it).")

    require_free_port(port)
    with serving(located := Home.locate(home), listen_beside_ui(located, port), connect) as browser:
        note(f"The data browser is at {browser}")
        note("Starting the Dagster UI...")
        serve_ui(located, port, "molmo_assets.cli.location", announce, lambda: note("Stopping the UI..."))


def forget(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="Its name or its file.")],
    home: HomeOption = None,
    exports: Annotated[bool, typer.Option("--exports", help="Remove its exports too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Drop a recipe from the home, and free what only it holds."""
    import_dagster()
    from molmo_assets.defs.forgetting import forget_recipe
    from molmo_assets.io.home import Home
    from molmo_assets.pipeline.forgetting import Forgetting

    forgetting = Forgetting.find(Home.locate(home), recipe, with_exports=exports)
    paths, sizes = forgetting.own_paths(), Counter[str]()
    for file in forgetting.raw_files():
        sizes.update(raw_files=1, raw_bytes=file.stat().st_size)
    raw = f"{counted(sizes['raw_files'], 'raw file')} ({decimal(sizes['raw_bytes'])}) that no other recipe holds"
    note("\n  ".join([f"Forgetting {forgetting.name} removes:", *map(str, paths), raw]))
    if kept := forgetting.exports.exists() and not exports:
        note(f"Its exports stay in {forgetting.exports}; --exports removes them too.")
    warn(forgetting.warnings())
    if not yes and not agrees("Remove these?", by_default=False):
        raise UsageError("Nothing was removed. Answer y, or pass -y.")
    forget_recipe(forgetting)
    if as_json:
        freed = {name: sizes[name] for name in ("raw_files", "raw_bytes")}
        return show_json({"recipe": forgetting.name, "removed": paths, **freed, "exports_kept": kept})
    show(f"Forgot {forgetting.name}.")


def _run(path: Path, home: "Home", as_json: bool, extra: dict[str, Any]) -> None:
    from molmo_assets.recipe.reading import read_recipe

    recipe = read_recipe(path)
    import_dagster()

    from molmo_assets.cli.bars import Bars
    from molmo_assets.defs.runner import run_recipe
    from molmo_assets.demo.resource import HubWithSample
    from molmo_assets.pipeline.inspecting.status import recipe_status

    with Bars() as bars:
        report = run_recipe(home, recipe, HubWithSample(home=str(home.root)), bars)
    with home.lock("catalog"):  # Another recipe may be rewriting it.
        standing = recipe_status(home, recipe)
    failures = [{"shard": each.shard, "stage": each.stage, "error": str(each.error)} for each in report.failures]
    warn(report.warnings)
    for each in report.failures:
        note(f"error: {each.stage}{f' of {each.shard}' if each.shard else ''}: {each.error}")
    if failures:
        standing["state"] = "failed"
    if as_json:
        work = {"work": report.work, "bytes_fetched": report.bytes_fetched}
        show_json(standing | work | {"warnings": report.warnings, "failures": failures} | extra)
    else:
        _show_status(standing)
        work_done = ", ".join(f"{stage} {count}" for stage, count in report.work.items()) or "no work"
        show(f"  this run  {work_done}; {decimal(report.bytes_fetched)} fetched")
    if report.exit_status or standing["state"] != "up to date":
        raise typer.Exit(report.exit_status or 1)


def _show_status(standing: dict[str, Any]) -> None:
    commit = f" at {standing['commit'][:10]}" if standing.get("commit") else ""
    show(f"{standing['recipe']}: {standing['state']} ({standing['source']}{commit})")
    show(*(f"  note      {remark}" for remark in standing["remarks"]))
    if standing["shards"] is None:
        return
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in standing["reasons"].items())
    episodes = f"{standing['valid']:,} valid, {standing['invalid']:,} invalid{reasons and f' ({reasons})'}"
    if standing["unreadable_files"]:
        episodes += f", {counted(standing['unreadable_files'], 'unreadable file')}"
    if standing["chosen"] is not None:
        episodes = f"{standing['chosen']:,} chosen; their packages hold {episodes}"
    stages = ", ".join(f"{stage} {done}/{standing['shards']}" for stage, done in standing["stages"].items())
    show(f"  shards    {stages}", f"  episodes  {episodes}")
    if standing["held_out"] is not None:
        show(f"  held out  {counted(standing['held_out'], 'episode')}")
    for part, own in groupby(map(Path, standing["trainer_folders"]), lambda split: split.parent):
        show(f"  MolmoBot  {part} ({', '.join(split.name for split in own)})")
    show(*(f"  train     {command}" for command in standing["trainer_commands"] if not standing["exports"]))
    for export in standing["exports"]:
        if not export["folders"]:
            show(f"  export    {export['name']}: NOT UP TO DATE: {export['why_not']}")
            continue
        amounts = f"{counted(export['episodes'], 'episode')}, {counted(export['samples'], 'sample')}"
        amounts += f", {decimal(export['bytes'])}"
        skipped = f", {export['skipped']} left out" if export["skipped"] else ""
        missing = "" if export["complete"] else f"; INCOMPLETE, {counted(export['shards_missing'], 'shard')} missing"
        show(
            f"  export    {export['name']}: {amounts}{skipped}{missing}",
            *(f"            {f}" for f in export["folders"]),
            *([f"            also at {export['to']}"] if export["to"] else []),
            *(f"  train     {command}" for command in export["train_with"]),
        )
