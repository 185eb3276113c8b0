"""The public face: its arguments."""

import os
from collections.abc import Mapping, Sequence

from molmo_assets.core.digests import fingerprint
from molmo_assets.loaders.resumable import Even, OnError, ResumableDataset, is_count
from molmo_assets.loaders.shards.decoding import MemberDecoder
from molmo_assets.loaders.shards.order import Order
from molmo_assets.loaders.shards.roots import Root, find_shards
from molmo_assets.loaders.shards.stream import ShardStream, Transform


class ShardDataset(ResumableDataset):
    """Decoded samples of `cosmos` and `webdataset` exports, and of other wdinfo sets. See docs/loaders.md."""

    _kind = "a ShardDataset"

    def __init__(
        self,
        roots: Root | Sequence[Root],
        *,
        keys: Sequence[str] | None = None,
        weights: Sequence[float] | None = None,
        shuffle: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: Even = None,
        epochs: int | None = 1,
        decoders: Mapping[str, MemberDecoder] | None = None,
        transforms: Sequence[Transform] = (),
        on_error: OnError = "raise",
    ) -> None:
        roots = [roots] if isinstance(roots, str | os.PathLike | Mapping) else list(roots)
        require = self._require
        require(bool(roots), "`roots` is empty. Give at least one.")
        require(is_count(shuffle, 0), "`shuffle` is the buffer's size: 0, or a number of samples such as 1000.")
        require(isinstance(transforms, Sequence) and all(map(callable, transforms)), "`transforms` lists functions.")
        require(all(map(callable, (decoders or {}).values())), "`decoders` maps keys or extensions to functions.")
        super().__init__(len(roots), weights, rank, world_size, even, epochs, on_error)

        shards = [find_shards(root, keys) for root in roots]
        plan = self._plan([sum(shard.samples for shard in root) for root in shards], seed)
        order = Order(shards, plan.quotas, bool(shuffle) or weights is not None, int(shuffle), plan.seed)
        self._follow(
            ShardStream(plan, order, dict(decoders or {}), tuple(transforms)),
            shards=fingerprint([[(shard.name, shard.samples) for shard in root] for root in shards]),
            shuffle=order.shuffle,
        )
