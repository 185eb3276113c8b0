"""Reads data that is known to be sound, so that a broken installation is never taken for broken episodes."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from molmo_assets.errors import FatalError, UsageError, is_machine_fault
from molmo_assets.quality.checks import check_rows
from molmo_assets.source.h5 import open_batch
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.contents import parse_exr, parse_png
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip, load_decoder
from molmo_assets.video.encode import exr_bytes, png_bytes

_CLIP = Path(__file__).with_name("self_test.mp4")
_COLOURS = ((200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 200))
"""Each fills one frame of that clip, which is H.264 with B-frames."""
_COLOUR_TOLERANCE = 8


def require_working_readers(*, of_radym: bool = False) -> None:
    """The first call in a process takes a few milliseconds, and later ones none."""
    require_working_decoder("pyav")
    _require_working_pictures() if of_radym else _require_working_h5()


@cache
def require_working_decoder(name: str) -> None:
    with _blaming(f"The decoder {name}", "av" if name == "pyav" else name):
        clip, decoder = Clip(_CLIP), load_decoder(name)
        check_bitstream(clip)
        decoder.scan(clip, every_frame=True)
        colours = [picture.mean(axis=(0, 1)) for picture in decoder.frames(clip)]
        if probe(clip).frames != len(_COLOURS) or not np.allclose(colours, _COLOURS, atol=_COLOUR_TOLERANCE):
            raise ValueError("it gives other pictures")


@cache
def _require_working_h5() -> None:
    content, row = io.BytesIO(), np.frombuffer(json.dumps({"arm": [0.5]}).encode(), np.uint8)
    with _blaming("The reader of h5 files", "h5py"):
        with h5py.File(content, "w") as h5:
            for path in ("actions/joint_pos", "obs/agent/qpos", "obs/agent/qvel"):
                h5.create_dataset(f"traj_0/{path}", data=np.tile(row, (3, 1)), compression="lzf")
            h5["traj_0/obs/sensor_param/camera/cam2world_gl"] = np.tile(np.eye(4), (3, 1, 1))
            h5["traj_0/obs_scene"] = "{}"
        with open_batch(BatchFile(Path("self_test.h5"), "", "", 0, ""), content) as batch:
            check_rows(batch.trajectory(0).episode(), min_steps=3)


@cache
def _require_working_pictures() -> None:
    values = np.arange(16, dtype=np.uint8).reshape(4, 4)
    with _blaming("The reader of depth and masks", "av OpenEXR"):
        found = parse_png(png_bytes(values)), *parse_exr(exr_bytes({"Z": values}), "Z")
        if not np.array_equal(found, [values, values]):
            raise ValueError("it gives other values")


@contextmanager
def _blaming(reader: str, libraries: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machine_fault(error) or isinstance(error, UsageError):
            raise
        raise FatalError(
            f"{reader} fails on a sample that is known to be sound ({type(error).__name__}: {str(error).rstrip('.')}), "
            f"so your data is not at fault. Run `pip install --force-reinstall {libraries}`, or upgrade molmo-assets."
        ) from None
