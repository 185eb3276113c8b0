"""The command `browse`."""

import threading
from contextlib import suppress
from typing import Annotated

import typer

from molmo_assets.cli.options import HomeOption
from molmo_assets.cli.output import note


def browse(
    home: HomeOption = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="[default: 3001, or any that is free]")
    ] = None,
) -> None:
    """Serve the data browser for the home, until Ctrl-C."""
    from molmo_assets.browser.address import listen
    from molmo_assets.browser.server import serving
    from molmo_assets.demo.source import connect
    from molmo_assets.io.home import Home

    located = Home.locate(home)
    with suppress(KeyboardInterrupt), serving(located, listen(located, port), connect) as url:
        note(f"The data browser is at {url} (Ctrl-C stops it).")
        threading.Event().wait()
