"""Normalisation values, by the exports' own code."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from molmo_assets.core.errors import BadEpisode, MolmoAssetsError
from molmo_assets.core.stats import QUANTILES, Summaries, Summary
from molmo_assets.formats.lerobot import openpi
from molmo_assets.loaders.episodes.order import Order
from molmo_assets.loaders.episodes.root import Listed
from molmo_assets.loaders.episodes.shaping import Shaper
from molmo_assets.loaders.episodes.trial import usable


def stats_of(order: Order, shapers: Sequence[Shaper], most_episodes: int | None) -> dict[str, dict[str, Any]]:
    """Each root counts by its share of an epoch. Episodes that cannot be used count for nothing."""
    lengths = (shaper.root.ticks_per_episode * row.stretching for shaper, row in zip(shapers, order.rows, strict=True))
    episodes = sum(quota / length for quota, length in zip(order.quotas, lengths, strict=True))
    share = 1 if most_episodes is None else min(1, most_episodes / episodes)
    order, stats, fault = replace(order, shuffle=True, seed=0), Summaries(), ""
    for number, (quota, shaper) in enumerate(zip(order.quotas, shapers, strict=True)):
        for unit in order.whole_units(number, ceil(quota * share)):
            for listed in (each for each in shaper.root.episodes(unit) if isinstance(each, Listed)):
                try:
                    exported = usable(shaper, unit, listed).exported
                except BadEpisode as why:
                    fault = f" {listed.ref.label}: {why}"
                    continue
                for name, vectors in (("state", exported.state), ("action", exported.action)):
                    stats.add(name, Summary.of(vectors.values[:: exported.stride]))
                if shaper.options.preset == "openpi":
                    stats.add(openpi.CHUNK_STATS, openpi.chunk_summary(exported, shaper.samples.horizon))
    if stats.ragged or not stats.by_name:
        cause = (
            f"its episodes differ in {' and '.join(sorted(stats.ragged))}." if stats.ragged else f"none fits.{fault}"
        )
        raise MolmoAssetsError(f"EpisodeDataset has no stats, since {cause} Check `config` and the other arguments.")
    return {name: summary.report(tuple(QUANTILES)) for name, summary in sorted(stats.by_name.items())}
