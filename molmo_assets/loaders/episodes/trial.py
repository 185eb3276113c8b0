"""Tries the arguments on a few episodes, so that those which fit nothing fail before any training."""

from dataclasses import dataclass
from random import Random

from molmo_assets.core.errors import BadEpisode, Reason, UsageError
from molmo_assets.loaders.episodes.footage import Footage
from molmo_assets.loaders.episodes.root import Listed, spread_over
from molmo_assets.loaders.episodes.shaping import ONE_ROBOT, Shaped, Shaper
from molmo_assets.loaders.episodes.steps import OpenEpisode, weighted_steps

_UNITS_COMPARED, _UNITS_BEFORE_DOUBT = 8, 200


@dataclass(frozen=True)
class Trial:
    example: Shaped
    steps_per_tick: float
    """Transforms shorten or drop episodes, and `like` changes their rate."""


def usable(shaper: Shaper, unit: int, listed: Listed) -> Shaped:
    """Raises BadEpisode for all that reading it would, but for damage that only decoding shows."""
    with shaper.root.holding(unit):
        shaped = shaper.shape(listed, Random(0))
        OpenEpisode(shaped, (), shaper, Footage())
    weighted_steps(shaped.exported, shaper.options.grasp_weight, Random(0))
    return shaped


def tried(shaper: Shaper) -> Trial:
    """All that fit must have the same layout."""
    root, found, faults, ticks = shaper.root, list[Shaped](), [], 0
    root.source.self_test()
    compared = spread_over(len(root.sizes), _UNITS_COMPARED)
    more = spread_over(len(root.sizes), _UNITS_BEFORE_DOUBT if root.cached_units is None else 0)
    for unit in dict.fromkeys([*compared, *more]):
        if found and unit not in compared:
            break
        for listed in root.episodes(unit):
            if not isinstance(listed, Listed):
                faults.append(listed.sentence)
                continue
            try:
                shaped = usable(shaper, unit, listed)
            except BadEpisode as why:
                faults.append(f"{listed.ref.label}: {why}")
                ticks += listed.ticks if why.reason == Reason.TRANSFORM else 0
                continue
            found.append(shaped)
            ticks += listed.ticks
            found[0].layout.require_same(shaped.layout, ONE_ROBOT)
            break
    if not found:
        first = faults[0] if faults else "`where` or a mask leaves out all that were tried."
        raise UsageError(f"EpisodeDataset: no episode of {root.name} that was tried can be used. {first}")
    return Trial(found[0], sum(each.exported.frames for each in found) / ticks)
