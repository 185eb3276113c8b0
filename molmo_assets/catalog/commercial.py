"""The release's list of the episodes that are cleared for commercial use."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.io.parquet import read_table, versioned, write_tables

COMMERCIAL_FILE = "commercial_episodes.parquet"
_ALLOWED = "valid_episodes_string"
_SCHEMA = pa.schema(
    [(name, pa.int64() if name == "part" else pa.string()) for name in ("config", "split", "part", "path", _ALLOWED)]
)
_WELL_FORMED = r"^\s*(\*|([0-9]{1,9}\s*,?\s*)*)\s*$"


def store_commercial_list(content: bytes, target: Path, label: str) -> None:
    try:
        rows = pq.ParquetFile(pa.BufferReader(content)).read().select(_SCHEMA.names).cast(_SCHEMA)
        if len(odd := rows.filter(pc.invert(pc.match_substring_regex(rows[_ALLOWED], _WELL_FORMED)))):
            raise ValueError(f"the row of {odd['path'][0]} has {str(odd[_ALLOWED][0])[:40]!r}")
    except (pa.ArrowException, KeyError, ValueError, OSError) as error:
        raise MolmoAssetsError(
            f"{label} is not a list of episodes with the columns {', '.join(_SCHEMA.names)} ({error}). "
            "Pin an earlier revision."
        ) from None
    write_tables(target, [rows], versioned(_SCHEMA))


class Clearance:
    """For one config and split. A package without a row has no cleared episode."""

    def __init__(self, stored: Path, config: str, split: str) -> None:
        rows = read_table(stored).filter((pc.field("config") == config) & (pc.field("split") == split))
        self._allowed: dict[str, str] = defaultdict(str)
        for part, path, allowed in zip(*(rows[name].to_pylist() for name in ("part", "path", _ALLOWED)), strict=True):
            self._allowed[f"part{part}/{path}"] += f" {allowed or ''}".replace(",", " ")

    def allows_any(self, package: str) -> bool:
        return bool(self._allowed.get(package, "").strip())

    def allows(self, package: str, ordinal: int | None) -> bool:
        """An episode whose ordinal is not known is allowed only where all are."""
        words = self._allowed.get(package, "").split()
        return "*" in words or ordinal in [int(word) for word in words]
