"""All that an h5 file says of its episodes, in a form that serves any recipe."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from molmo_assets.errors import BadEpisode
from molmo_assets.quality.checks import Rules
from molmo_assets.quality.clips import outline_clip
from molmo_assets.quality.self_test import require_working_readers
from molmo_assets.quality.verdicts import FileVerdicts, describe_file, judge_episode
from molmo_assets.recipe.values import ANY_ROBOT
from molmo_assets.source.h5 import open_batch
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.layout import ClipFile

_FOR_ANY_RECIPE = Rules(cameras={ANY_ROBOT: ()}, video=None)


@dataclass(frozen=True)
class ScoutedFile:
    verdicts: FileVerdicts
    """An episode that passes here has not had its videos checked."""
    sightings: dict[int, dict[str, dict[str, int]] | None] = field(default_factory=dict)
    """By trajectory: `Trajectory.first_sightings`."""
    counted: list[bool] | None = None
    """For each episode, whether the release's list of commercial episodes counts it; None if that is unknown."""


def scout_file(file: BatchFile) -> ScoutedFile:
    require_working_readers(of_radym=isinstance(file, ClipFile))
    if isinstance(file, ClipFile):
        return ScoutedFile(FileVerdicts(file, (outline_clip(file.clip),)), {0: None})
    described = describe_file(file, _FOR_ANY_RECIPE)
    if described.error:
        return ScoutedFile(described)
    episodes = tuple(
        judge_episode(file, each, _FOR_ANY_RECIPE, measured=True) if each.valid else each for each in described.episodes
    )
    sightings: dict[int, dict[str, dict[str, int]] | None] = {each.key.traj: {} for each in episodes}
    with open_batch(file) as batch:
        for traj in sightings:
            with suppress(BadEpisode):
                sightings[traj] = batch.trajectory(traj).first_sightings()
        shipped = batch.shipped_mask()
    counted = [True] * len(episodes) if shipped is None else shipped.tolist()
    is_sure = shipped is None or list(sightings) == list(range(len(counted)))
    return ScoutedFile(replace(described, episodes=episodes), sightings, counted if is_sure else None)
