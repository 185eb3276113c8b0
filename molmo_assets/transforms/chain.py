"""A recipe's transforms, applied in turn."""

from collections.abc import Sequence
from dataclasses import replace

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.robots import UNKNOWN_ROBOT
from molmo_assets.core.user_code import UserCode, UserCodeError


def with_robot(episode: Episode, robot: str | None) -> Episode:
    """`robot` is the recipe's name for one that is not recognised."""
    return replace(episode, robot=robot) if robot and episode.robot == UNKNOWN_ROBOT else episode


def transformed(episode: Episode, transforms: Sequence[UserCode]) -> Episode:
    """Raises BadEpisode for one that they leave out."""
    for code in transforms:
        result = code(episode, episode.ref.label)
        if result is not None and not (isinstance(result, Episode) and result.ref == episode.ref):
            raise UserCodeError(
                f"{code.reference} gave {str(result)[:60]} for {episode.ref.label}. "
                "Return an Episode with the same `ref`, or None to leave it out."
            )
        if result is None or not len(result):
            raise BadEpisode(Reason.TRANSFORM, f"{code.reference} leaves it out.")
        episode = result
    return episode
