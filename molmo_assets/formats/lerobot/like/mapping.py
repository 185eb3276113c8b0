"""`map`: which of our cameras and numbers fills each feature of the template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field, FiniteFloat, StrictStr, ValidationError

from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.formats.lerobot import schema
from molmo_assets.formats.lerobot.like.template import FLOAT_TYPES, Template
from molmo_assets.recipe.settings import Settings
from molmo_assets.recipe.values import Choice

MAIN_FEATURES = {schema.STATE: "state", "state": "state", schema.ACTION: "action", "actions": "action"}
"""For these, a bare name is one of the export's state, or of its action. Velocities may be named like either."""
UNDECIDED = "CHOOSE"
"""What a proposal says where it has no idea."""
_NOBODYS = ""


class CameraSource(Settings):
    name: StrictStr = Field(alias="from")
    fit: Choice[Literal["crop", "stretch"]] | None = None


class NumberSource(Settings):
    name: StrictStr = Field(alias="from")
    """Once read, `<vectors>/<dimension>`."""
    scale: FiniteFloat = 1.0
    offset: FiniteFloat = 0.0


class Constant(Settings):
    value: FiniteFloat


_Source = TypeVar("_Source", CameraSource, NumberSource, Constant)


@dataclass(frozen=True)
class FeatureMap:
    cameras: dict[str, CameraSource]
    numbers: dict[str, dict[str, NumberSource | Constant]]
    """By feature and dimension."""

    @classmethod
    def read(cls, given: Mapping[str, Any], template: Template) -> "FeatureMap":
        """What `given` leaves out is looked for under the template's own name."""
        for key in sorted(given.keys() - {*template.streams, *template.vectors}):
            hint = suggest(key, [*template.streams, *template.vectors])
            raise UsageError(f"map.{key}: the data set of `like` has no such feature to fill. {hint}")
        cameras = {
            key: _source(CameraSource, given.get(key) or key.removeprefix(schema.IMAGES), f"map.{key}")
            for key in template.streams
        }
        numbers = {}
        for key, names in template.vectors.items():
            own = _by_dimension(key, given.get(key), names)
            numbers[key] = {name: _number(template, key, name, own.get(name)) for name in names}
        return cls(cameras, numbers)


def _by_dimension(key: str, given: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, dict) and not (given.keys() & ({"from", "value"} - {*names})):
        for name in sorted(given.keys() - {*names}):
            raise UsageError(f"map.{key}.{name}: that feature has no such dimension. {suggest(name, names)}")
        return given
    listed = given if isinstance(given, list) else [given]
    if len(listed) != len(names):
        raise UsageError(f"map.{key}: it gives {len(listed)} of {len(names)} numbers. Give one for each.")
    return dict(zip(names, listed, strict=True))


def _number(template: Template, key: str, name: str, given: Any) -> NumberSource | Constant:
    where, dtype = f"map.{key}.{name}", template.features[key]["dtype"]
    if given == UNDECIDED:
        raise UsageError(f"{where}: put a name of ours in place of {UNDECIDED}, or {{value: N}} for a fixed number.")
    if given is None:
        speaks_for_itself = key in MAIN_FEATURES and key not in template.unnamed and dtype in FLOAT_TYPES
        return _source(NumberSource, f"{MAIN_FEATURES[key] if speaks_for_itself else _NOBODYS}/{name}", where)
    if isinstance(given, dict) and "value" in given:
        constant = _source(Constant, given, where)
        with np.errstate(all="ignore"):
            stored = float(np.array(constant.value).astype(dtype))
        if not (np.isfinite(stored) if dtype in FLOAT_TYPES else stored == constant.value):
            raise UsageError(f"{where}: {constant.value:g} is no {dtype}. Give a value that is.")
        return constant
    if dtype not in FLOAT_TYPES:
        raise UsageError(f"{where}: it is {dtype}, and our numbers are not. Give it one `value`, or drop the feature.")
    source = _source(NumberSource, given, where)
    if "/" in source.name:
        return source
    if key not in MAIN_FEATURES:
        raise UsageError(f"{where}: say whose it is, as in state/{source.name} or action/{source.name}.")
    return source.model_copy(update={"name": f"{MAIN_FEATURES[key]}/{source.name}"})


def _source(kind: type[_Source], given: Any, where: str) -> _Source:
    keys: list[str] = [field.alias or name for name, field in kind.model_fields.items()]
    if not isinstance(given, str | dict):
        raise UsageError(f"{where}: give a name of ours, or `from` with a name; for a fixed number, `value`.")
    for key in sorted(given.keys() - {*keys}) if isinstance(given, dict) else ():
        raise UsageError(f"{where}.{key}: unknown key. {suggest(key, keys)}")
    try:
        return kind.model_validate({"from": given} if isinstance(given, str) else given)
    except ValidationError as error:
        raise UsageError(f"{where}.{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
