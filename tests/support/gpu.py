"""Real GPU decoders where there are any, and the CPU stand-in for NVIDIA's library."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from molmo_assets.core.errors import UsageError
from molmo_assets.video import choice
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.encode import Codec, write_video
from molmo_assets.video.gpu import devices as gpus
from molmo_assets.video.gpu import self_test as trial
from molmo_assets.video.pyav import decoded_frames

ON_HARDWARE = pytest.param("nvdec", marks=pytest.mark.gpu)
NVDECS = [ON_HARDWARE, "cpu stand-in for nvdec"]
_BOUND_TO_THE_LIBRARY = ("PyNvVideoCodec", "molmo_assets.video.gpu.sessions", "molmo_assets.video.gpu.nvdec")


def forget_trials():
    choice._availability.cache_clear()
    trial._outcome.cache_clear()


class StandIn:
    def __init__(self, patch, log):
        self.patch, self.log = patch, log

    def fail(self, fault):
        self.patch.setenv("STAND_IN_FAULT", fault)

    def logged(self):
        """What has happened since the last call, in any process."""
        lines = self.log.read_text().splitlines()
        self.log.write_text("")
        return lines


@contextmanager
def standing_in(folder):
    """Processes that start meanwhile get the stand-in too."""
    real = {name: sys.modules.pop(name) for name in _BOUND_TO_THE_LIBRARY if name in sys.modules}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("nvdec_stand_in"))
        patch.setattr(gpus, "count_gpus", gpus.count_gpus)
        patch.setenv("STAND_IN_LOG", str(log := folder / "stand-in.log"))
        log.touch()
        forget_trials()
        try:
            yield StandIn(patch, log)
        finally:
            forget_trials()
            for name in _BOUND_TO_THE_LIBRARY:
                sys.modules.pop(name, None)
            sys.modules.update(real)


@contextmanager
def decoder_named(name, folder):
    if "stand-in" in name:
        with standing_in(folder):
            yield load_decoder("nvdec")
        return
    try:
        choice.choose_decoder(name)
    except UsageError as why:
        # A machine that should have a GPU must not pass by skipping.
        if name == "nvdec" and gpus.count_gpus() and "not installed" not in str(why):
            raise
        pytest.skip(str(why))
    yield load_decoder(name)


COLOUR_TAGS = ["colormatrix=undef", "colormatrix=bt709", "fullrange=on", "colormatrix=bt709:fullrange=on:chromaloc=2"]


def tagged_video(folder, tags):
    """The same planes each time; the tags say how to read them."""
    codec = Codec("libx264", "yuv420p", {"preset": "veryfast", "x264-params": tags})
    write_video(folder / "tagged.mp4", decoded_frames(trial.trial_clip(0)), (200, 120), 15, codec)
    return folder / "tagged.mp4"
