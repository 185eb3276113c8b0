"""All that the datasets ask of torch, with an answer for when it is not installed."""

import os
from typing import TYPE_CHECKING, Any

try:
    import torch
    import torch.utils.data
except ImportError:
    torch = None

if TYPE_CHECKING or torch is None:

    class Base:
        pass

else:
    # DataLoader goes by isinstance, and may be imported after the dataset was made: so torch is imported now.
    Base = torch.utils.data.IterableDataset


def worker_place() -> tuple[int, int] | None:
    """This DataLoader worker's number, and how many there are."""
    info = torch and torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info else None


def rank_place() -> tuple[int, int]:
    """The rank and world size: of the process group, or else as torchrun announces them."""
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def shared_integers(values: Any) -> Any:
    """In memory that forked and spawned workers share. Without torch there are no workers."""
    return torch.as_tensor(values, device="cpu").share_memory_() if torch else values
