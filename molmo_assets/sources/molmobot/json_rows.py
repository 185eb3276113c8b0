"""JSON as h5 files hold it: a row of bytes for each step, padded with zeros."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.sources.molmobot.log import GroupRow


def stored_text(stored: Any) -> str:
    content = stored.tobytes() if isinstance(stored, np.ndarray) else stored
    return str(content.decode() if isinstance(content, bytes) else content).rstrip("\0")


def parse_rows(stored: NDArray[Any], path: str) -> list[GroupRow]:
    if stored.ndim != 2 or stored.dtype.itemsize != 1:
        raise BadEpisode(Reason.ROW_UNREADABLE, f"{path} is {stored.dtype} {stored.shape}, not rows of JSON.")
    # One view drops every row's padding. Rows are parsed apart, so that two values in one are caught.
    texts: list[bytes] = np.ascontiguousarray(stored).view(f"S{stored.shape[1]}").ravel().tolist()
    try:
        return list(map(orjson.loads, texts))
    except orjson.JSONDecodeError:
        return _parse_slowly(texts, path)


def _parse_slowly(texts: Sequence[bytes], path: str) -> list[GroupRow]:
    """Finds the row at fault. Python's parser, which wrote them, also takes NaN and Infinity."""
    rows = []
    for index, text in enumerate(texts):

        def finite(number: str, index: int = index) -> float:
            if not math.isfinite(value := float(number)):
                raise BadEpisode(Reason.NOT_FINITE, f"{path} row {index} holds {number}.")
            return value

        try:
            rows.append(json.loads(text.decode(), parse_constant=finite, parse_float=finite))
        except (ValueError, RecursionError):
            raise BadEpisode(Reason.ROW_UNREADABLE, f"{path} row {index} is cut off or is not JSON.") from None
    return rows
