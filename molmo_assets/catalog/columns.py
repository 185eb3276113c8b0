"""Columns that users' functions compute. A function's return annotation gives its column's type."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from molmo_assets.catalog.tables import CATALOGUED, SCOUTED
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, UsageError
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.user_code import UserCode, UserCodeError
from molmo_assets.sources.base import Source
from molmo_assets.transforms.chain import with_robot

_TYPES = {
    "float": pa.float64(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "str": pa.string(),
    "list[str]": pa.list_(pa.string()),
}


def column_field(name: str, code: UserCode) -> pa.Field:
    """It runs no code, so that a filter can be checked before any work."""
    if name in (*SCOUTED.names, *CATALOGUED.names):
        raise UsageError(f"columns.{name}: the catalog has a column of that name. Choose another.")
    written = re.sub(r"['\" ]|\|\s*None", "", code.returns) or "float"
    if written not in _TYPES:
        raise UsageError(f"columns.{name}: {code.reference} returns {code.returns}. Write one of: {', '.join(_TYPES)}.")
    return pa.field(name, _TYPES[written], metadata={"description": f"from {code.reference}"})


def column_fields(columns: Mapping[str, UserCode]) -> list[pa.Field]:
    return [column_field(name, code) for name, code in columns.items()]


def column_values(
    source: Source, robot: str | None, columns: Mapping[str, UserCode], ref: EpisodeRef
) -> dict[str, Any] | MolmoAssetsError:
    """Runs in a worker. A value is None if the episode's own data is at fault."""
    values: dict[str, Any] = dict.fromkeys(columns)
    try:
        episode = with_robot(source.episode(ref), robot)
        for name, code in columns.items():
            with suppress(BadEpisode):
                values[name] = _as_typed(code(episode, ref.label), column_field(name, code), code, ref)
    except BadEpisode:
        pass
    except MolmoAssetsError as error:
        return error
    return values


def _as_typed(value: Any, column: pa.Field, code: UserCode, ref: EpisodeRef) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    # Arrow would cut 0.5 to 0, take True for 1.0, and spell a word out as a list.
    kinds = {"double": (int, float), "int64": (int,), "bool": (bool,), "string": (str,)}.get(
        str(column.type), (list, tuple)
    )
    with suppress(pa.ArrowException, OverflowError):
        if plain is None or type(plain) in kinds:
            return pa.array([plain], column.type, from_pandas=True)[0].as_py()  # NaN would pass `> 1` in SQL.
    raise UserCodeError(
        f"{code.reference} gave {repr(value)[:60]} for {ref.label}, but its column holds {column.type}. "
        f"Annotate what it returns, as one of: {', '.join(_TYPES)}."
    )


def with_columns(episodes: pa.Table, fields: Sequence[pa.Field], values: Mapping[str, Mapping[str, Any]]) -> pa.Table:
    """`values` are by column and episode id."""
    for column in fields:
        by_id = values.get(column.name, {})
        episodes = episodes.append_column(
            column, pa.array(map(by_id.get, episodes["episode_id"].to_pylist()), column.type)
        )
    return episodes
