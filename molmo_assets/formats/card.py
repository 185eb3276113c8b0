"""A data set's README, which is also its card on the hub."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from molmo_assets.formats.base import Format
from molmo_assets.formats.description import meanings_of
from molmo_assets.io.files import write_bytes

CARD_FILE = "README.md"
_MARK = "made by molmo-assets"
_OWN_TEXT = b"<!-- molmo-assets rewrites what is above this line. Add your own text below it. -->\n"
_HUB_LICENCES = re.compile(r"odc-by|(odbl|mit|apache-2\.0|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0)$")
"""The hub refuses a card with a licence that it does not know."""
_FOR_ALL = (
    "The action at a frame is the one taken from that frame.",
    "Episodes that failed their task may be included: `episodes.parquet` has each one's `success`.",
)
_Group = Mapping[str, Any]
"""A group's entry in export.json."""


def write_card(folder: Path, groups: Sequence[_Group], format: Format, attribution: Mapping[str, str | None]) -> bool:
    """False if the user has put a README of their own there, which stays."""
    licence, is_lerobot = attribution["licence"], format.settings.format == "lerobot"
    fields: dict[str, Any] = {"task_categories": ["robotics"], "tags": ["LeRobot"] * is_lerobot + ["molmo-assets"]}
    if licence:
        fields["license"] = known[0] if (known := _HUB_LICENCES.match(licence.lower())) else "other"
    if is_lerobot and [group["folder"] for group in groups] == ["."]:
        fields["configs"] = [{"config_name": "default", "data_files": "data/*/*.parquet"}]
    terms = "\n\n".join(filter(None, [licence, attribution["credit"]]))
    parts = [
        f"---\n{yaml.safe_dump(fields)}---",
        "# Robot episodes",
        f"A {format.settings.format} data set, {_MARK}. {' '.join(_FOR_ALL)}",
        *(_section(group, format) for group in groups),
        f"## Licence and credit\n\n{terms or 'The source states neither.'}",
    ]
    card, path = "\n\n".join([*parts, ""]).encode(), folder / CARD_FILE
    found = path.read_bytes().replace(b"\r\n", b"\n") if path.is_file() else b""
    if is_users_readme(path) and not card.startswith(found):  # Ours may have been cut before its mark.
        return False
    write_bytes(path, card + _OWN_TEXT + found.partition(_OWN_TEXT)[2])
    return True


def is_users_readme(path: Path) -> bool:
    marks = _MARK.encode(), _OWN_TEXT
    return path.name == CARD_FILE and path.is_file() and not any(mark in path.read_bytes() for mark in marks)


def with_data(command: str, folder: PurePosixPath | Path) -> str:
    return f"DATA={shlex.quote(str(folder))}; {command}"


def _section(group: _Group, format: Format) -> str:
    folder, counts = PurePosixPath("/path/to/this/folder", group["folder"]), group["counts"]
    command = format.training_command(group)
    code = f"sh\n{with_data(command, folder)}" if command else f"python\n{format.opening_code(Path(folder))}"
    notes = [
        f"{counts['episodes']:,} {group['robot']} episodes with {counts['frames']:,} frames.",
        f"Cameras: {', '.join(group['cameras'])}.",
        *(f"{key.capitalize()}: {text}." for key, text in meanings_of([group]).items()),
        *format.training_notes(group),
    ]
    heading = "Train on it" if group["folder"] == "." else f"Train on {group['folder']}"
    return f"## {heading}\n\n```{code}\n```\n\n" + "\n".join(f"- {note}" for note in notes)
