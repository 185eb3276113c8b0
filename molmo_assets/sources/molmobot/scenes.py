"""`obs_scene`: one JSON object about the task, any field of which may be absent or odd."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from molmo_assets.core.episode import Referral, Scene
from molmo_assets.sources.molmobot.json_rows import stored_text
from molmo_assets.sources.molmobot.object_names import asset_of, category_of

_NO_INSTRUCTION = "NOT-SAMPLED"
_SHORTEST_STEP_MS, _LONGEST_STEP_MS = 1, 60_000
_OBJECT_ROLES = ("pickup_obj_name", "pickup_name", "object_name")
_RECEPTACLE_ROLES = ("place_name",)


def parse_scene_fields(stored: Any) -> dict[str, Any]:
    """Empty if it is not JSON, as training needs none of it."""
    try:
        # Python refuses a whole number of thousands of digits, and the other fields would go with it.
        fields = json.loads(stored_text(stored), parse_int=lambda digits: (float if digits[30:] else int)(digits))
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def scene_of(fields: Mapping[str, Any]) -> Scene:
    step_ms, expressions = fields.get("policy_dt_ms"), fields.get("referral_expressions")
    is_step = _is_number(step_ms) and _SHORTEST_STEP_MS <= fields["policy_dt_ms"] <= _LONGEST_STEP_MS
    thing, receptacle = _text(fields.get("object_name")), _text(fields.get("place_receptacle_name"))
    phrases, places = _phrases(expressions, _OBJECT_ROLES), _phrases(expressions, _RECEPTACLE_ROLES)
    return Scene(
        task_type=_text(fields.get("task_type")),
        instruction=_text(fields.get("task_description")) or _text(fields.get("text")),
        step_ms=float(fields["policy_dt_ms"]) if is_step else None,
        object=category_of(thing, tuple(phrases)),
        receptacle=category_of(receptacle, tuple(places)),
        object_id=asset_of(thing),
        receptacle_id=asset_of(receptacle),
        object_phrases=tuple(phrases),
        referrals=(*_referrals("object", phrases), *_referrals("receptacle", places)),
    )


def phase_names(fields: Mapping[str, Any], numbers: Iterable[float]) -> list[str]:
    """Each policy numbers its phases in its own way, so only the names can be compared."""
    stated = fields.get("policy_phases")
    names = (
        {number: _text(name) for name, number in stated.items() if _is_number(number)} if type(stated) is dict else {}
    )
    return [(names.get(number) or "unknown").lower() for number in numbers]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _text(value: Any) -> str | None:
    usable = isinstance(value, str) and value not in ("", _NO_INSTRUCTION)
    return str(value).encode(errors="replace").decode() if usable else None


def _phrases(expressions: Any, roles: tuple[str, ...]) -> dict[str, float]:
    """From `{role: [[phrase, probability], ...]}`, the likeliest first. A bare phrase will do too."""
    given: Any = next(filter(None, map(expressions.get, roles)), []) if isinstance(expressions, dict) else []
    pairs = [each if isinstance(each, list) else [each] for each in (given if isinstance(given, list) else [given])]
    pairs.sort(key=lambda pair: -pair[1] if pair[1:] and _is_number(pair[1]) else 0)
    found: dict[str, float] = {}
    for pair in pairs:
        if pair and (phrase := _text(pair[0])):
            found.setdefault(phrase, pair[1] if pair[1:] and _is_number(pair[1]) and 0 <= pair[1] <= 1 else 0)
    return found


def _referrals(role: str, phrases: Mapping[str, float]) -> list[Referral]:
    """Without probabilities, all are equally likely."""
    total = sum(phrases.values())
    return [Referral(role, phrase, stated / total if total else 1 / len(phrases)) for phrase, stated in phrases.items()]
