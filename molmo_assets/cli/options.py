"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="[default: $MOLMO_ASSETS_HOME, else ./molmo-home]"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
PortOption = Annotated[int, typer.Option("--port", min=1, max=65535, metavar="N", help="The UI's port.")]
