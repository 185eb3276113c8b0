"""One episode's rows, out of a parquet file that may hold many."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molmo_assets.core.errors import BadEpisode, Reason, is_machine_fault
from molmo_assets.core.vectors import Floats
from molmo_assets.sources.lerobot.metadata import stamp_of


def read_rows(file: Path, index: int, names: Sequence[str], label: str) -> pa.Table:
    """Those of the named columns that the file has. Only row groups that may hold the episode are read."""
    try:
        stamp = stamp_of(file)
        footer, least, most = _footer(file, stamp)
        wanted = tuple(name for name in names if name in footer.schema.to_arrow_schema().names)
        groups = tuple(np.flatnonzero((least <= index) & (index <= most)).tolist())
        table = _row_groups(file, stamp, groups, wanted)
        return table.filter(pc.equal(table["episode_index"], index))
    except FileNotFoundError:
        raise BadEpisode(Reason.SOURCE_UNREADABLE, f"{label} does not exist.") from None
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        if is_machine_fault(error):
            raise
        raise BadEpisode(Reason.SOURCE_UNREADABLE, f"{label} cannot be read ({str(error)[:200]}).") from None


@lru_cache(maxsize=16)
def _footer(file: Path, _stamp: object) -> tuple[pq.FileMetaData, Floats, Floats]:
    """Also the least and the greatest episode of each row group."""
    footer = pq.read_metadata(file)
    if "episode_index" not in (paths := [footer.schema.column(n).path for n in range(footer.num_columns)]):
        raise ValueError("it has no column episode_index")
    known = (footer.row_group(n).column(paths.index("episode_index")).statistics for n in range(footer.num_row_groups))
    ends = [(each.min, each.max) if each and each.has_min_max else (-np.inf, np.inf) for each in known]
    least, most = np.array(ends, np.float64).reshape(-1, 2).T
    return footer, least, most


@lru_cache(maxsize=2)  # Converted data sets have one group for a whole file.
def _row_groups(file: Path, stamp: object, groups: tuple[int, ...], names: tuple[str, ...]) -> pa.Table:
    with pq.ParquetFile(file, metadata=_footer(file, stamp)[0]) as parquet:
        return parquet.read_row_groups(groups, names, use_threads=False)


def numbers_in(rows: pa.Table, name: str, width: int = 1) -> Floats:
    """(rows, width), with NaN for a gap."""
    if name not in rows.column_names:
        raise BadEpisode(Reason.ROW_UNREADABLE, f"its rows have no column {name}.")
    values = rows[name].combine_chunks()
    values = getattr(values, "storage", values)  # With `datasets` imported, a matrix is of an extension type.
    is_ragged = False
    try:
        while hasattr(values, "flatten"):
            is_ragged |= len(pc.unique(pc.list_value_length(values))) > 1
            values = values.flatten()
        flat = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)
    except pa.ArrowException:
        raise BadEpisode(Reason.ROW_UNREADABLE, f"its column {name} does not hold numbers.") from None
    if is_ragged or flat.size != len(rows) * width:
        raise BadEpisode(Reason.LENGTH_MISMATCH, f"its {name} does not have {width} numbers in each row.")
    return np.asarray(flat, np.float64).reshape(len(rows), width)
