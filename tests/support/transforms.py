"""Transforms, as a user writes them."""


def every_third_step(episode):
    return episode.select(range(0, len(episode), 3))
