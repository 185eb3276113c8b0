"""What the built-in transforms share: finding dimensions by name, and renaming those that they change."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats, LazyVectors, Vectors

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
DELTA, CLOSURE = "delta", "closure"
_GROUP_AND_AXIS = re.compile(r"(?P<group>.+)_(?P<axis>\d+|[xyz]|q[wxyz]|r\d\d)", re.DOTALL)


def group_of(name: str) -> str:
    """A name that ends in no number or axis, such as `elbow_flex.pos`, is a group of its own."""
    return match["group"] if (match := _GROUP_AND_AXIS.fullmatch(name)) else name


def marked(name: str, mark: str) -> str:
    """`arm_3` becomes `arm_delta_3`."""
    return f"{(group := group_of(name))}_{mark}{name.removeprefix(group)}"


def has_mark(name: str, mark: str) -> bool:
    return group_of(name).endswith(f"_{mark}")


def is_of_gripper(name: str) -> bool:
    return "gripper" in name.lower()


def names_of(vectors: Vectors, group: str) -> list[str]:
    return [name for name in vectors.names if group_of(name) == group]


def columns_of(vectors: Vectors, names: list[str]) -> Floats:
    return np.asarray(vectors.values[:, [vectors.names.index(name) for name in names]], dtype=np.float64)


def each_changed(offered: Mapping[str, Vectors], change: Callable[[Vectors], Vectors]) -> LazyVectors:
    """On first use, so that a key which cannot be changed costs only the exports that ask for it."""
    return LazyVectors({key: partial(lambda name: change(offered[name]), key) for key in offered})


def preferred(offered: Mapping[str, Vectors], key: str) -> Vectors:
    """From a source without that key, its first."""
    if not offered:
        raise BadEpisode(Reason.ACTIONS_MISSING, "it lacks states or actions, which the transform needs.")
    return offered[key if key in offered else next(iter(offered))]
