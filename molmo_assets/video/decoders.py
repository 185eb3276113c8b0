"""Makes the decoder that a name stands for."""

from molmo_assets.core.errors import UsageError
from molmo_assets.video.choice import GPU_DECODERS, choose_decoder
from molmo_assets.video.types import Decoder


def load_decoder(name: str) -> Decoder:
    if name in GPU_DECODERS:
        from molmo_assets.video.gpu.self_test import proven_decoder

        return proven_decoder(name)
    if choose_decoder(name).name == "decord":
        try:
            from molmo_assets.video.decord import DecordDecoder
        except ImportError:
            raise UsageError("decord is not installed: it has wheels for x86-64 only. Use pyav.") from None
        return DecordDecoder()
    from molmo_assets.video.pyav import PyAVDecoder

    return PyAVDecoder()
