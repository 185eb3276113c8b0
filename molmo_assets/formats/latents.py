"""Latents from a Wan VAE and a T5 encoder. torch is imported only when they are asked for."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.batches import batched
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import FatalError, UsageError
from molmo_assets.formats.archives import npz_bytes
from molmo_assets.formats.scratch import Blob
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.io.files import write_bytes
from molmo_assets.io.locks import FileLock
from molmo_assets.recipe.settings import Latents
from molmo_assets.video.depth import FARTHEST_M

MAX_PROMPT_TOKENS = 512
_Clip = NDArray[Any] | list[Any]
"""An array, or a list of colour pictures that are tensors on a GPU already."""


def require_extra() -> None:
    if missing := [name for name in ("torch", "diffusers", "transformers") if find_spec(name) is None]:
        raise UsageError(f"latents: they need {', '.join(missing)}. In the checkout, run: pip install '.[latents]'")


def encode_clips(settings: Latents, clips: Iterable[_Clip]) -> Iterator[NDArray[np.float32]]:
    """From (T, H, W, 3) uint8 colour or (T, H, W, 1) metres, to normalised (C, 1 + ceil((T - 1) / 4), H / 8, W / 8)."""
    import torch

    vae = _vae(settings.vae)
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    for (on_device, _), alike in groupby(map(_filled, clips), key=_kind):
        for batch in batched(alike, settings.batch):
            try:
                inputs = _device_input(batch) if on_device else torch.from_numpy(np.stack([*map(_as_input, batch)]))
                with torch.inference_mode():
                    # The mode and not a sample, so that the same input gives the same bytes.
                    encoded = vae.encode(inputs.to(vae.device)).latent_dist.mode()
            except torch.OutOfMemoryError:
                raise FatalError("The GPU ran out of memory. Lower latents.batch or compute.workers.") from None
            yield from ((encoded.float().cpu() - mean) / std).numpy()


def _filled(clip: _Clip) -> Any:
    """The VAE takes 4k + 1 frames, and drops any over in silence; so the last is repeated."""
    more = -(len(clip) - 1) % 4
    return clip + clip[-1:] * more if isinstance(clip, list) else np.concatenate([clip, *[clip[-1:]] * more])


def _kind(clip: _Clip) -> tuple[bool, tuple[int, ...]]:
    return isinstance(clip, list), (len(clip), *clip[0].shape[:2])


def _device_input(batch: list[Any]) -> Any:
    import torch

    return torch.stack([torch.stack(clip) for clip in batch]).permute(0, 4, 1, 2, 3).float() / 127.5 - 1


def _as_input(clip: NDArray[Any]) -> NDArray[np.float32]:
    """In [-1, 1], channels first."""
    scaled = clip.astype(np.float32) / np.float32(127.5 if clip.dtype == np.uint8 else FARTHEST_M / 2) - 1
    return np.broadcast_to(scaled, (*scaled.shape[:3], 3)).transpose(3, 0, 1, 2)


def encoded_prompt(settings: Latents, prompt: str, cache_folder: Path) -> Blob:
    """An npz of `data` (tokens, width) and `prompt`. Workers share a folder, so each prompt is encoded once."""
    name = fingerprint(_model_identity(settings.text_encoder), prompt)
    path = cache_folder / f"prompts-v{FORMAT_VERSION}" / name[:2] / f"{name}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "lock"):
            if not path.exists():
                write_bytes(path, npz_bytes(data=_encode_text(settings.text_encoder, prompt), prompt=np.array(prompt)))
    return Blob.of_file(path)


def torch_bytes(array: NDArray[np.float32]) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(torch.from_numpy(np.array(array)), buffer)
    return buffer.getvalue()


def _model_identity(name: str) -> object:
    files = sorted(Path(name).glob("*")) if Path(name).is_dir() else []
    return name, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _encode_text(name: str, prompt: str) -> NDArray[np.float32]:
    import torch

    tokenizer, encoder = _text_encoder(name)
    tokens = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=MAX_PROMPT_TOKENS).to(encoder.device)
    with torch.inference_mode():
        return np.asarray(encoder(input_ids=tokens.input_ids).last_hidden_state[0].float().cpu())


@cache
def _vae(name: str) -> Any:
    from diffusers import AutoencoderKLWan

    with _loading("latents.vae", name):
        try:
            config, subfolder = AutoencoderKLWan.load_config(name), None
        except OSError:  # A whole pipeline keeps it in a subfolder.
            config, subfolder = AutoencoderKLWan.load_config(name, subfolder="vae"), "vae"
        if config.get("_class_name") != AutoencoderKLWan.__name__:
            raise ValueError("it is not a Wan VAE")
        return AutoencoderKLWan.from_pretrained(name, subfolder=subfolder, low_cpu_mem_usage=False).to(_device()).eval()


@cache
def _text_encoder(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForTextEncoding, AutoTokenizer
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with _loading("latents.text_encoder", name):
        return AutoTokenizer.from_pretrained(name), AutoModelForTextEncoding.from_pretrained(name).to(_device()).eval()


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def _loading(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{key}: '{name}' cannot be loaded ({cause}). Give a model's hub name or folder.") from None
