"""What an open episode takes, from which follows how many `memory` has room for."""

from math import prod

from molmo_assets.loaders.episodes.options import RootOptions, SampleOptions
from molmo_assets.loaders.episodes.shaping import Shaped

_DECODER_BYTES, _DECODER_BYTES_PER_PIXEL = 1_000_000, 21
"""Measured on H.264 as the release has it, with av 15, which takes most. Depth has twice the samples in a pixel."""
_MOST_OPEN_FILES = 512
"""Half of what a process may usually have. So an episode counts for at least its share of them."""
_LARGEST_RELEASED_PIXELS, _MOST_RELEASED_CAMERAS = 1024 * 576, 5


def lane_bytes(shaped: Shaped | None, options: RootOptions, samples: SampleOptions, memory: int) -> int:
    """Without an episode to go by, it reckons with the release's largest."""
    if shaped:
        views = {view.camera.name: (view, name in shaped.layout.with_depth) for name, view in shaped.views.items()}
        videos = [(prod(view.framing.source), prod(view.size), has_depth) for view, has_depth in views.values()]
    else:
        count = _MOST_RELEASED_CAMERAS if options.cameras is None else len(options.cameras)
        videos = [(_LARGEST_RELEASED_PIXELS, _LARGEST_RELEASED_PIXELS, samples.depth)] * count
    total = _DECODER_BYTES
    for stored, shown, has_depth in videos:
        total += _DECODER_BYTES + stored * _DECODER_BYTES_PER_PIXEL + shown * 3 * samples.history
        if has_depth:
            total += _DECODER_BYTES + 2 * stored * _DECODER_BYTES_PER_PIXEL + shown * 4 * samples.history
    return max(total, memory * sum(1 + has_depth for *_, has_depth in videos) // _MOST_OPEN_FILES)
