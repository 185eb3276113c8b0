"""Tries the arguments on a few episodes, so that those which fit nothing fail before any training."""

from random import Random

from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.loaders.episodes.root import Listed, spread_over
from molmo_assets.loaders.episodes.shaping import ONE_ROBOT, Shaped, Shaper
from molmo_assets.loaders.episodes.steps import weighted_steps

_UNITS_COMPARED, _UNITS_BEFORE_DOUBT = 8, 200


def tried(shaper: Shaper) -> Shaped:
    """An episode that fits. Those that it compares with it must have the same layout."""
    root, found, faults = shaper.root, list[Shaped](), []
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
                with root.holding(unit):
                    shaped = shaper.shape(listed, Random(0))
                weighted_steps(shaped.exported, shaper.options.grasp_weight, Random(0))
            except BadEpisode as why:
                faults.append(f"{listed.ref.label}: {why}")
                continue
            found.append(shaped)
            found[0].layout.require_same(shaped.layout, ONE_ROBOT)
            break
    if not found:
        first = faults[0] if faults else "`where` or a mask leaves out all that were tried."
        raise UsageError(f"EpisodeDataset: no episode of {root.name} that was tried can be used. {first}")
    return found[0]
