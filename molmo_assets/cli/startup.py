"""Importing Dagster is most of a short run's time."""

import gc
from functools import cache
from importlib import import_module


@cache
def import_dagster() -> None:
    """The objects that it makes live for ever. Searching them for garbage costs a second, at the start and the end."""
    gc.disable()
    try:
        import_module("molmo_assets.defs.runner")
        gc.freeze()
    finally:
        gc.enable()
