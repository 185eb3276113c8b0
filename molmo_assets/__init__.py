"""MolmoBot-data from the Hugging Face hub to verified training shards.

The names in `__all__` are the public Python API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from molmo_assets.core.errors import MolmoAssetsError

if TYPE_CHECKING:
    from molmo_assets.core.episode import Camera, Episode, Scene
    from molmo_assets.core.keys import EpisodeRef
    from molmo_assets.core.vectors import Vectors
    from molmo_assets.defs.component import RecipeComponent
    from molmo_assets.defs.definitions import build_definitions
    from molmo_assets.defs.inputs import PublishedExport
    from molmo_assets.formats.base import Format
    from molmo_assets.loaders.episodes.dataset import EpisodeDataset
    from molmo_assets.loaders.radym import RadymDataset
    from molmo_assets.loaders.shards.dataset import ShardDataset
    from molmo_assets.pipeline.catalog_reader import Catalog, open_catalog
    from molmo_assets.sources.base import Entry, Source
    from molmo_assets.sources.molmobot.streaming import stream_steps
    from molmo_assets.transforms.views import ExportedEpisode

__version__ = "0.3.0"
__all__ = [
    "Camera",
    "Catalog",
    "Entry",
    "Episode",
    "EpisodeDataset",
    "EpisodeRef",
    "ExportedEpisode",
    "Format",
    "MolmoAssetsError",
    "PublishedExport",
    "RadymDataset",
    "RecipeComponent",
    "Scene",
    "ShardDataset",
    "Source",
    "Vectors",
    "build_definitions",
    "open_catalog",
    "stream_steps",
]

# Loaded on first use: a worker process or `--help` should not pay for importing Dagster.
_LAZY = {
    "Camera": "molmo_assets.core.episode",
    "Catalog": "molmo_assets.pipeline.catalog_reader",
    "Entry": "molmo_assets.sources.base",
    "Episode": "molmo_assets.core.episode",
    "EpisodeDataset": "molmo_assets.loaders.episodes.dataset",
    "EpisodeRef": "molmo_assets.core.keys",
    "ExportedEpisode": "molmo_assets.transforms.views",
    "Format": "molmo_assets.formats.base",
    "PublishedExport": "molmo_assets.defs.inputs",
    "RadymDataset": "molmo_assets.loaders.radym",
    "RecipeComponent": "molmo_assets.defs.component",
    "Scene": "molmo_assets.core.episode",
    "ShardDataset": "molmo_assets.loaders.shards.dataset",
    "Source": "molmo_assets.sources.base",
    "Vectors": "molmo_assets.core.vectors",
    "build_definitions": "molmo_assets.defs.definitions",
    "open_catalog": "molmo_assets.pipeline.catalog_reader",
    "stream_steps": "molmo_assets.sources.molmobot.streaming",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
