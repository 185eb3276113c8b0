"""Options that several commands share."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from molmo_assets.core.keys import DecoderName

HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="[default: $MOLMO_ASSETS_HOME, else ./molmo-home]"),
]
RecipeArgument = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
PortOption = Annotated[int, typer.Option("--port", min=1, max=65535, metavar="N", help="The UI's port.")]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A folder with houses somewhere below it.")]
WorkersOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="[default: one for each usable core]")]
CamerasOption = Annotated[list[str] | None, typer.Option(metavar="NAME...", help="Only these cameras.")]
DecoderOption = Annotated[
    DecoderName,
    typer.Option(case_sensitive=False, help="auto is pyav."),
]

_MOST_VALUES = dict.fromkeys(("--cameras", "--keys", "--group-by", "--features"), math.inf) | {"--check-visibility": 2}


def repeat_flags(arguments: Sequence[str]) -> list[str]:
    """`--keys a b`, as the official scripts take it, becomes `--keys a --keys b`, as typer does."""
    expanded: list[str] = []
    flag, values = "", 0
    for argument in arguments:
        if argument.startswith("-"):
            flag, values = argument, 0
        else:
            if 0 < values < _MOST_VALUES.get(flag, 0):
                expanded.append(flag)
            values += 1
        expanded.append(argument)
    return expanded


def absolute(folder: Path) -> Path:
    return Path(os.path.abspath(folder.expanduser()))  # noqa: PTH100 (links keep their place)
