"""A short command spends much of its time searching for garbage among objects that all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """They are searched neither now, nor later, nor when Python ends."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def import_dagster() -> None:
    with making_lasting_objects():
        import_module("molmo_assets.defs.runner")
