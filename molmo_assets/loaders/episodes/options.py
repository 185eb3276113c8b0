"""EpisodeDataset's arguments, as typed settings."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictStr

from molmo_assets.recipe.reading import from_arguments
from molmo_assets.recipe.settings import Export, Settings, Use
from molmo_assets.recipe.values import Bytes, Choice, Count, Many, Seed, Size, Some

_Model = TypeVar("_Model", bound=Settings)
_PathText = Annotated[
    StrictStr, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given)
]
_OF_AN_EXPORT = ("action", "state", "preset", "crop", "like", "map")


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
    local_dir: Annotated[_PathText, AfterValidator(os.path.expanduser)] | None = None
    cameras: Annotated[dict[StrictStr, Some[StrictStr]], BeforeValidator(_by_name)] | None = None
    """By their names in a sample: patterns for the cameras that each may be."""
    transforms: Many[Use] = ()
    grasp_weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    paraphrase: StrictBool = False
    action: Any = None
    state: Any = None
    preset: Any = None
    size: Size | None = None
    crop: Any = None
    like: Annotated[_PathText, AfterValidator(os.path.expanduser)] | None = None
    map: Any = None

    def export(self) -> Export:
        """The LeRobot export whose numbers these are."""
        keys = {key: value for key in _OF_AN_EXPORT if (value := getattr(self, key)) is not None}
        return checked(Export, {"format": "lerobot", "resize": None if self.like else self.size, **keys})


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
    return from_arguments(model, dict(keys), lambda key: f"EpisodeDataset: {key}")
