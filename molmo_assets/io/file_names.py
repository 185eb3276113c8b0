"""Names that are not UTF-8, as archives from old systems leave them. No catalog or receipt can hold one."""

import os
import re
from pathlib import Path

from molmo_assets.core.errors import BadEpisode, Reason


def escaped(name: str) -> str:
    """Unchanged if it is UTF-8. Else it shows where the fault is, and names no file."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_escaped(path: Path) -> bool:
    return bool(re.search(r"\\x[89a-f][0-9a-f]", str(path))) and not path.exists()


def require_utf8(path: Path, label: str) -> None:
    if is_escaped(path):
        raise BadEpisode(Reason.FILE_NAME, f"a name in the path of {label} is not UTF-8. Rename it.")
