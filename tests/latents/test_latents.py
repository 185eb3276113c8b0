"""The real loading code, on a tiny random Wan VAE and t5-small. `make test-latents` installs torch and runs these."""

import io
import os

import numpy as np
import pytest

from tests.support import truth
from tests.support.commands import convert
from tests.support.truth import SHOULDER, STORED, WRIST
from tests.support.windows import read_windows

torch = pytest.importorskip("torch", reason="needs the latents extra: make test-latents")
diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
TEXT_ENCODER = os.environ.get("TEST_TEXT_ENCODER")
pytestmark = pytest.mark.skipif(not TEXT_ENCODER, reason="needs a copy of t5-small: make test-latents")
PROMPT = "Pick up the mug and put it in the bowl"
CROP = ["--crop", "0,74,0,140"]


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    torch.manual_seed(0)
    model = diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1).eval()
    model.folder = tmp_path_factory.mktemp("pipeline")
    model.save_pretrained(model.folder / "vae")
    return model


def encoded(vae, frames):
    """Frames in [0, 1], encoded alone."""
    clip = torch.tensor(np.array(frames), dtype=torch.float32).expand(-1, -1, -1, 3).permute(3, 0, 1, 2)[None] * 2 - 1
    with torch.no_grad():
        latent = vae.encode(clip).latent_dist.mean[0].numpy()
    mean, std = (np.reshape(values, (-1, 1, 1, 1)) for values in (vae.config.latents_mean, vae.config.latents_std))
    return (latent - mean) / std


def source(house, stream):
    return np.array(truth.decode(STORED[5].video(house, stream)))[:, :32, :48]


def load(content):
    return np.load(io.BytesIO(content), allow_pickle=False)


def test_each_window_gets_the_latents_of_its_own_frames(house, vae, tmp_path):
    flags = ["--buffer", "9s48", "--depth", "--cameras", WRIST, "--vae", vae.folder, "--text-encoder", TEXT_ENCODER]
    convert(house, tmp_path, "webdataset", *CROP, *flags, "--num-workers", 1)
    first, last = read_windows(tmp_path)[-2:]  # Serial 4 comes before, valid without its short video.
    clips = {
        "lat_rgb": source(house, WRIST) / 255,
        "lat_depth": truth.metres(source(house, f"{WRIST}_depth"))[..., None] / 0.55,
    }
    for sample, start, frames in ((first, 0, [*range(10), 9, 9, 9]), (last, 48, [*range(48, 56), *[55] * 5])):
        for label, clip in clips.items():
            assert list(sample[label]) == [(start + number, 0) for number in range(4)]
            found = np.stack([load(content)["data"] for content in sample[label].values()], axis=1)
            np.testing.assert_allclose(found, encoded(vae, clip[frames]), atol=1e-4)
            assert np.abs(found - encoded(vae, clip[np.add(frames, 1)])).max() > 1e-3

    tokens = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER)(PROMPT, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.T5EncoderModel.from_pretrained(TEXT_ENCODER)(**tokens).last_hidden_state[0]
    language = load(last["lat_language"][48, 0])
    assert language["prompt"] == PROMPT
    np.testing.assert_allclose(language["data"], expected, atol=1e-5)


def test_an_export_of_latents_alone_encodes_each_prompt_once(hub, project, vae):
    latents = {"vae": str(vae.folder / "vae"), "text_encoder": TEXT_ENCODER, "only": True, "batch": 2}
    export = {"format": "webdataset", "buffer": "4_r1", "resize": "-1x32", "latents": latents}
    project.run(source={"max_shards": 1}, cameras=[WRIST, SHOULDER], exports=[export])
    samples = read_windows(project.export("webdataset"))
    assert {label for sample in samples for label in sample} == {
        "lat_rgb",
        "lat_language",
        "pose",
        "intrinsics",
        "timestep",
        "time_cam",
        "action",
    }
    assert {load(content)["data"].shape for sample in samples for content in sample["lat_rgb"].values()} == {(16, 2, 4)}
    assert (len(samples), len(list(project.home.glob("state/cache/prompts*/*/*.npz")))) == (4, 3)


def test_radym_latents_load_as_weights_with_a_batch_axis(house, vae, tmp_path):
    for out in ("a", "b"):
        convert(house, tmp_path / out, "radym", *CROP, "--cameras", SHOULDER, "--vae", vae.folder, "--num-workers", 1)
    latent = torch.load(next(tmp_path.glob("a/views/0/latent/*.pkl")), weights_only=True)
    np.testing.assert_allclose(
        latent, encoded(vae, source(house, SHOULDER)[[*range(58), 57, 57, 57]] / 255)[None], atol=1e-4
    )
    assert truth.checksums(tmp_path / "a") == truth.checksums(tmp_path / "b")


def test_a_wrong_size_or_model_is_explained(house, tmp_path):
    assert "resize them to multiples of 8" in convert(house, tmp_path / "a", "radym", "--latents", status=2)["error"]
    error = convert(house, tmp_path / "b", "radym", *CROP, "--vae", TEXT_ENCODER, status=2)["error"]
    assert error.startswith(f"latents.vae: '{TEXT_ENCODER}' cannot be loaded")
