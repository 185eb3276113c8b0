"""What the simulator's name for an object says: its category, and which asset it is."""

import re
from collections import Counter
from collections.abc import Sequence

_HASHED = re.compile(r"(?:(?P<category>.*?)_)?(?P<asset>[0-9a-f]{32})(?:_.*)?", re.IGNORECASE | re.DOTALL)
_NUMBERED = re.compile(r"(?P<asset>(?P<category>.*?)(?:_\d+)?)(?:_\d+)*", re.DOTALL)
_OBJAVERSE = "obja"
_AFTER_THE_NOUN = re.compile(
    r"[,(]|\s(?:at|behind|beside|by|containing|featuring|filled|for|from|holding|in|inside|made|near|next|of|on|shaped"
    r" like|that|under|used|which|with|without)\s"
)


def asset_of(name: str | None) -> str | None:
    """The same in every house: 32 hex digits, or a name such as `Bowl_25`."""
    return _parts(name)[1]


def category_of(name: str | None, phrases: Sequence[str] = ()) -> str | None:
    """`objamug_<hex>_1_0_4` is a `mug`. `obja_<hex>_2_0_0` and `pickup/0_0/<hex>` are what their phrases call them."""
    return _parts(name)[0].lower().removeprefix(_OBJAVERSE).strip("_") or _common_noun(phrases)


def _parts(name: str | None) -> tuple[str, str | None]:
    last = (name or "").rpartition("/")[2]
    match = _HASHED.fullmatch(last) or _NUMBERED.fullmatch(last)
    return (match["category"] or "", match["asset"] or None) if match else ("", None)


def _common_noun(phrases: Sequence[str]) -> str | None:
    """`red mug`, `mug` and `mug with a handle` agree on `mug`. A tie goes to a noun that stands alone."""
    lowered = [phrase.lower() for phrase in phrases]
    words = (re.findall(r"[\w'-]+", _AFTER_THE_NOUN.split(phrase)[0]) for phrase in lowered)
    nouns = Counter(each[-1] for each in words if each)
    return max(nouns, key=lambda noun: (nouns[noun], noun in lowered), default=None)
