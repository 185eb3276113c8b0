"""MolmoBot-data from the Hugging Face hub to verified training shards.

The names in `__all__` are the public Python API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from molmo_assets.errors import MolmoAssetsError

if TYPE_CHECKING:
    from molmo_assets.defs.definitions import build_definitions
    from molmo_assets.loaders.radym import RadymDataset
    from molmo_assets.loaders.shards.dataset import ShardDataset
    from molmo_assets.loaders.steps import stream_steps

__version__ = "0.3.0"
__all__ = ["MolmoAssetsError", "RadymDataset", "ShardDataset", "build_definitions", "stream_steps"]

# Loaded on first use: a worker process or `--help` should not pay for importing Dagster.
_LAZY = {
    "RadymDataset": "molmo_assets.loaders.radym",
    "ShardDataset": "molmo_assets.loaders.shards.dataset",
    "build_definitions": "molmo_assets.defs.definitions",
    "stream_steps": "molmo_assets.loaders.steps",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
