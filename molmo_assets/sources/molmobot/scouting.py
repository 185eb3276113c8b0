"""All that an h5 file says of its episodes, in a form that serves any recipe."""

from contextlib import suppress
from dataclasses import replace

from molmo_assets.core.errors import BadEpisode
from molmo_assets.sources.molmobot.checks import describe_file, judge_episode
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.validation.checks import FOR_ANY_RECIPE
from molmo_assets.validation.verdicts import ScoutedFile


def scout_file(file: BatchFile) -> ScoutedFile:
    described = describe_file(file, FOR_ANY_RECIPE)
    if described.error:
        return ScoutedFile(described)
    episodes = tuple(
        judge_episode(file, each, FOR_ANY_RECIPE, measured=True) if each.valid else each for each in described.episodes
    )
    sightings: dict[int, dict[str, dict[str, int]] | None] = {each.key.traj: {} for each in episodes}
    with open_batch(file) as batch:
        for traj in sightings:
            with suppress(BadEpisode):
                sightings[traj] = batch.trajectory(traj).visibility_counts()
        shipped = batch.shipped_mask()
    counted = [True] * len(episodes) if shipped is None else shipped.tolist()
    is_sure = shipped is None or list(sightings) == list(range(len(counted)))
    return ScoutedFile(replace(described, episodes=episodes), sightings, counted if is_sure else None)
