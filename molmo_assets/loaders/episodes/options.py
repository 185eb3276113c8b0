"""EpisodeDataset's arguments, as typed settings."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, StrictBool, StrictStr, ValidationError

from molmo_assets.core.errors import UsageError
from molmo_assets.recipe.reading import _explain
from molmo_assets.recipe.settings import Export, Settings, Use
from molmo_assets.recipe.values import Bytes, Choice, Count, Many, Seed, Some

_Model = TypeVar("_Model", bound=Settings)
_PathText = Annotated[
    StrictStr, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given)
]
_OF_AN_EXPORT = {
    "action": "action",
    "state": "state",
    "preset": "preset",
    "size": "resize",
    "crop": "crop",
    "like": "like",
    "map": "map",
}


def _by_name(cameras: Any) -> Any:
    names = [cameras] if isinstance(cameras, str) else cameras
    return {name: name for name in names} if isinstance(names, list | tuple) else cameras


class RootOptions(Settings):
    """Those that each source of a list may have of its own."""

    path: _PathText
    format: Choice[StrictStr] | None = None
    recipe: _PathText | None = None
    config: Some[StrictStr] | None = None
    split: StrictStr = "train"
    where: StrictStr | None = None
    revision: StrictStr = "main"
    cameras: Annotated[dict[StrictStr, Some[StrictStr]], BeforeValidator(_by_name)] | None = None
    """By their names in a sample: patterns for the cameras that each may be."""
    transforms: Many[Use] = ()
    grasp_weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    paraphrase: StrictBool = False
    action: Any = None
    state: Any = None
    preset: Any = None
    size: Any = None
    crop: Any = None
    like: _PathText | None = None
    map: Any = None

    def export(self) -> Export:
        """The LeRobot export whose numbers these are."""
        keys = {key: value for name, key in _OF_AN_EXPORT.items() if (value := getattr(self, name)) is not None}
        return checked(Export, {"format": "lerobot", **keys})


class SampleOptions(Settings):
    history: Annotated[Count, Field(le=1000)] = 1
    horizon: Annotated[Count, Field(le=10_000)] = 16
    depth: StrictBool = False
    intrinsics: StrictBool = False
    poses: StrictBool = False


class ReadingOptions(Settings):
    shuffle: StrictBool = True
    seed: Seed = 0
    memory: Bytes
    cache: Bytes
    cache_dir: _PathText | None = None
    stats_episodes: Count | None = None


def checked(model: type[_Model], keys: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(dict(keys))
    except ValidationError as error:
        problems = (
            f"EpisodeDataset: {str(each['loc'][0]).replace('resize', 'size')}: {_explain(each)}"
            for each in error.errors()
        )
        raise UsageError("\n".join(problems)) from None
