"""The `molmo-assets` command. Each command imports what it needs when it runs, so that starting is quick."""

import signal
import sys

import typer

from molmo_assets.cli import browser, catalog, doctor, episodes, exports, folders, hub, plan, recipes
from molmo_assets.cli.options import repeat_flags
from molmo_assets.cli.output import fail
from molmo_assets.core.errors import MolmoAssetsError, explain_os_error

app = typer.Typer(
    help="MolmoBot-data, from the Hugging Face hub to verified training shards.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    recipes.demo,
    recipes.run,
    plan.plan,
    recipes.status,
    recipes.ui,
    browser.browse,
    recipes.forget,
    catalog.query,
    episodes.show,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(catalog.saved, name="catalog")
app.command("list")(hub.list_hub)
app.command()(hub.download)
app.command()(folders.validate)
app.command()(folders.repair)
app.command()(folders.stats)
app.command()(exports.convert)
app.command()(exports.verify)


def main() -> None:
    # A job started in the background inherits an ignored SIGINT, and would pass that on to Dagster.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    try:
        app(repeat_flags(sys.argv[1:]), prog_name="molmo-assets")
    except (MolmoAssetsError, OSError) as error:
        explained = explain_os_error(error, "molmo-assets") if isinstance(error, OSError) else error
        fail(explained, as_json="--json" in sys.argv)
