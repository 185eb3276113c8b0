"""Reads data that is known to be sound, so that a broken installation is never taken for broken episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from molmo_assets.core.errors import FatalError, UsageError, is_machine_fault
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.types import Clip

_CLIP = Path(__file__).with_name("self_test.mp4")
_COLOURS = ((200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 200))
"""Each fills one frame of that clip, which is H.264 with B-frames."""
_COLOUR_TOLERANCE = 8


@cache
def require_working_decoder(name: str) -> None:
    with blaming(f"The decoder {name}", "av" if name == "pyav" else name):
        clip, decoder = Clip(_CLIP), load_decoder(name)
        check_bitstream(clip)
        decoder.scan(clip, every_frame=True)
        colours = [picture.mean(axis=(0, 1)) for picture in decoder.frames(clip)]
        if probe(clip).frames != len(_COLOURS) or not np.allclose(colours, _COLOURS, atol=_COLOUR_TOLERANCE):
            raise ValueError("it gives other pictures")


@contextmanager
def blaming(reader: str, libraries: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machine_fault(error) or isinstance(error, UsageError):
            raise
        raise FatalError(
            f"{reader} fails on a sample that is known to be sound ({type(error).__name__}: {str(error).rstrip('.')}), "
            f"so your data is not at fault. Run `pip install --force-reinstall {libraries}`, or upgrade molmo-assets."
        ) from None
