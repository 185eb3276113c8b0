"""Where PyAV's releases differ. The loaders run beside trainers that pin any from 15 to 19."""

from typing import Any

import av
from av.container import InputContainer

_VERSION = int(av.__version__.split(".")[0])

ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if _VERSION < 19 else {}
"""A title need not be UTF-8. PyAV 19 allows for that by itself, and no longer takes the argument."""
ONE_THREAD: dict[str, Any] = {"threads": 1} if _VERSION >= 17 else {}
"""For a reformatter. Before PyAV 17 it has only one."""


def index_of(container: InputContainer, stream: av.VideoStream) -> Any:
    """Each stored frame's `pos`, `size` and `is_discard`. Before PyAV 17, only reading the packets tells."""
    return stream.index_entries if _VERSION >= 17 else [packet for packet in container.demux(stream) if packet.size]
