"""A transform that drops each episode's first steps."""

from molmo_assets import Episode


def skip_start(episode: Episode, steps: int = 5) -> Episode:
    return episode.select(range(steps, len(episode)))
