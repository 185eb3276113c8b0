"""Files that only save time. One that is absent, stale or damaged is written again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from molmo_assets.core.digests import fingerprint
from molmo_assets.formats.scratch import Blob
from molmo_assets.io.checksums import crc_of
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.files import replacing

Span = Sequence[int]
"""An offset and a size."""
Put = Callable[[bytes], Span]


@dataclass(frozen=True)
class Derived:
    path: Path
    facts: dict[str, Any]

    def blob(self, span: Span) -> Blob:
        return Blob(str(self.path), *span)


def derived(stem: Path, inputs: object, write: Callable[[Put], dict[str, Any]]) -> Derived:
    """`write` puts the bulk in pieces, and returns facts that say where they lie. The caller is the only writer."""
    path, index, wanted = Path(f"{stem}.bin"), Path(f"{stem}.json"), fingerprint(inputs)
    stored = read_document(index)
    if stored and stored["fingerprint"] == wanted and path.exists() and crc_of(path) == stored["crc"]:
        return Derived(path, stored["facts"])
    with replacing(path) as partial, partial.open("wb") as file:
        facts = write(lambda content: (file.tell(), file.write(content)))
    write_document(index, {"fingerprint": wanted, "crc": crc_of(path), "facts": facts})
    return Derived(path, facts)
