"""Other ways to give an episode's instruction: our wordings of its task, filled with its own phrases."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import product
from math import prod
from random import Random

from molmo_assets.core.episode import Episode, Scene

_CARRYING = (
    "Pick up the {object} and place it WHERE the {receptacle}",
    "Pick up the {object} and put it WHERE the {receptacle}",
    "Put the {object} WHERE the {receptacle}",
    "Lift the {object} and set it down WHERE the {receptacle}",
    "Grasp the {object}, then leave it WHERE the {receptacle}",
    "The {object} should go WHERE the {receptacle}",
)
_SAME_PLACE = (("in or on",), ("next to", "beside"), ("in", "into"), ("on", "onto"))
_SAME_TASK = (
    *(tuple(each.replace("WHERE", where) for where in place for each in _CARRYING) for place in _SAME_PLACE),
    ("Pick up the {object}", "Pick the {object} up", "Lift up the {object}", "Grasp the {object} and lift it"),
    ("Open the {object}", "Get the {object} open", "The {object} should be opened"),
)
"""The wordings of a row mean the same. An instruction is known by its words: a task type does not say in or beside."""


def paraphrase(episode: Episode, seed: int = 0) -> Episode:
    """The draw depends on the seed and the episode's id alone."""
    texts, probabilities = zip(*paraphrases(episode.scene), strict=True)
    (drawn,) = Random(f"{seed} {episode.ref.id}").choices(texts, probabilities)
    return replace(episode, scene=replace(episode.scene, instruction=drawn)) if drawn else episode


def paraphrases(scene: Scene) -> list[tuple[str, float]]:
    """Instructions with probabilities that sum to 1. Wordings are equally likely, and phrases as the source says.

    An instruction that is none of our wordings, or names nothing by one of its phrases, stays as it is.
    """
    instruction = scene.instruction or ""
    for wordings in _SAME_TASK if scene.referrals else ():
        for said in filter(None, (_names_in(instruction, wording) for wording in wordings)):
            known = {role: _other_names(scene, role, name) for role, name in said.items()}
            if any(known.values()):
                return _filled(wordings, {role: known[role] or {name: 1.0} for role, name in said.items()})
    return [(instruction, 1.0)]


def _names_in(instruction: str, wording: str) -> dict[str, str]:
    pattern = wording.format(object="(?P<object>.+?)", receptacle="(?P<receptacle>.+?)")
    match = re.fullmatch(pattern + r"\.?", instruction, re.IGNORECASE)
    return match.groupdict() if match else {}


def _other_names(scene: Scene, role: str, name: str) -> dict[str, float]:
    """Empty unless `name` is among them, since it may say what they do not."""
    if role == "receptacle" and "color" in (scene.task_type or ""):
        return {}  # Only its colour tells it from its twins, and a phrase may leave that out.
    phrases = {each.phrase: each.probability for each in scene.referrals if each.role == role}
    return phrases if name.casefold() in (phrase.casefold().removesuffix(".") for phrase in phrases) else {}


def _filled(wordings: tuple[str, ...], names: dict[str, dict[str, float]]) -> list[tuple[str, float]]:
    weights: dict[str, float] = defaultdict(float)
    for wording, *phrases in product(wordings, *names.values()):
        chosen = dict(zip(names, phrases, strict=True))
        weights[wording.format(**chosen)] += prod(names[role][phrase] for role, phrase in chosen.items())
    total = sum(weights.values())
    return [(text, weight / total) for text, weight in weights.items() if weight]
