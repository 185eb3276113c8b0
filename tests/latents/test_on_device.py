"""Pictures that stay on the GPU. With the stand-in, the same torch code runs on CPU tensors, and no hardware is tested."""

from contextlib import closing

import numpy as np
import pytest

from molmo_assets.core.errors import BadEpisode
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.recipe.reading import export_from_flags
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import find_batch_files
from molmo_assets.transforms.views import FrameCache
from molmo_assets.video.container import probe
from molmo_assets.video.framing import Framer, Framing
from molmo_assets.video.gpu.devices import GpuFault
from molmo_assets.video.pyav import decoded_frames
from molmo_assets.video.types import Clip
from tests.support import truth
from tests.support.gpu import COLOUR_TAGS, NVDECS, decoder_named, tagged_video
from tests.support.truth import SHOULDER, STORED, WRIST

torch = pytest.importorskip("torch", reason="needs the latents extra: make test-latents")
diffusers = pytest.importorskip("diffusers")

from molmo_assets.formats import latents  # noqa: E402
from molmo_assets.video.gpu import tensors  # noqa: E402


@pytest.fixture(params=NVDECS)
def nvdec(request, tmp_path, monkeypatch):
    with decoder_named(request.param, tmp_path) as decoder:
        if "stand-in" in request.param:
            monkeypatch.setattr(tensors, "use_gpu", lambda gpu: True)
        elif not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        yield decoder


def on_device(nvdec, video, crop=None, resize=None):
    info = probe(Clip(video))
    framing = Framing.of(info, crop, resize)
    pictures = nvdec.on_device(Clip(video), framing, info.frames, range(info.frames))
    return framing, torch.stack(list(pictures.values())).cpu().numpy().astype(int)


@pytest.mark.parametrize("tags", COLOUR_TAGS)
def test_colours_are_the_cpus(nvdec, tags, tmp_path):
    video = tagged_video(tmp_path, tags)
    assert np.abs(on_device(nvdec, video)[1] - truth.decode(video)).max() <= tensors.COLOUR_TOLERANCE


def test_a_wrong_matrix_or_length_is_refused(nvdec, tmp_path, monkeypatch):
    clip = Clip(tagged_video(tmp_path, COLOUR_TAGS[0]))
    with pytest.raises(BadEpisode, match="does not decode to 21 frames"):
        nvdec.on_device(clip, Framing.of(probe(clip), None, None), 21, [0])
    monkeypatch.setitem(tensors._RED_AND_BLUE_SHARES, 2, tensors._BT709)
    with pytest.raises(GpuFault, match="its colours differ"):
        on_device(nvdec, clip.path)


@pytest.mark.parametrize(("crop", "resize"), [(None, (64, 96)), ((3, 1, 5, 7), (128, 200)), ((3, 1, 5, 7), None)])
def test_a_crop_and_resize_match_the_cpus(nvdec, house, crop, resize):
    video = STORED[5].video(house, WRIST)
    framing, found = on_device(nvdec, video, crop, resize)
    wanted = np.array([frame.to_ndarray() for frame in map(Framer(framing, "rgb24"), decoded_frames(Clip(video)))])
    distance = np.abs(found - wanted).mean()
    assert distance < 2
    for axis in (0, 1, 2):  # A frame late or a pixel aside would fit worse.
        assert distance < min(np.abs(np.roll(found, shift, axis) - wanted).mean() for shift in (-1, 1))


class Recorder:
    """Keeps what the VAE is given, and encodes only a corner of it."""

    def __init__(self):
        self.model, self.inputs = diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1).eval(), []
        self.model.to(latents._device())
        self.config, self.device = self.model.config, self.model.device

    def encode(self, batch):
        self.inputs += list(batch.cpu().numpy())
        return self.model.encode(batch[..., :8, :8])


@pytest.mark.parametrize(
    "keys",
    [
        {"format": "radym", "frame_stride": 3, "cameras": [WRIST, SHOULDER]},
        {"format": "webdataset", "buffer": "6s12", "frame_stride": 2, "depth": True, "cameras": [WRIST]},
    ],
)
def test_the_encoder_gets_the_same_clips_without_their_passing_the_host(nvdec, house, keys, tmp_path, monkeypatch):
    export = export_from_flags(keys | {"crop": "0,2,0,4", "latents": {"batch": 2}})
    with open_batch(next(find_batch_files(house))) as batch:
        episode = batch.trajectory(STORED[5].traj).log()
    (tmp_path / "prompt").touch()
    monkeypatch.setattr(latents, "encoded_prompt", lambda *_: Blob.of_file(tmp_path / "prompt"))

    def inputs(decoder):
        recorder, writer = Recorder(), load_format(export)
        monkeypatch.setattr(latents, "_vae", lambda name: recorder)
        with closing(Scratch(tmp_path / decoder, tmp_path)) as scratch:
            writer.convert(writer.prepare(episode, keys["cameras"], FrameCache(decoder=decoder)), scratch)
        return np.array(recorder.inputs)

    wanted, from_host, as_input = inputs("pyav"), [], latents._as_input
    monkeypatch.setattr(latents, "_as_input", lambda clip: from_host.append(clip.dtype) or as_input(clip))
    found = inputs("nvdec")
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() * 127.5 < tensors.COLOUR_TOLERANCE + 0.01
    assert len(found) > len(from_host) == from_host.count(np.float32)
