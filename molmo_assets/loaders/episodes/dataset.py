"""The public face: its arguments, and which kind of root each source is."""

import atexit
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import FatalError, UsageError
from molmo_assets.core.keys import REPO_ID
from molmo_assets.loaders.episodes.cache import PackageCache, usual_cache_dir
from molmo_assets.loaders.episodes.folder import FolderRoot
from molmo_assets.loaders.episodes.memory import lane_bytes
from molmo_assets.loaders.episodes.options import ReadingOptions, RootOptions, SampleOptions, checked
from molmo_assets.loaders.episodes.order import Order, Row
from molmo_assets.loaders.episodes.repo import RepoRoot
from molmo_assets.loaders.episodes.root import Root
from molmo_assets.loaders.episodes.shaping import ALIKE, Layout, Shaper
from molmo_assets.loaders.episodes.stats import stats_of
from molmo_assets.loaders.episodes.stream import EpisodeStream
from molmo_assets.loaders.episodes.trial import tried
from molmo_assets.loaders.resumable import Even, OnError, ResumableDataset
from molmo_assets.loaders.stream import Sample

_Path = str | os.PathLike[str]
_Source = _Path | Mapping[str, Any]


_passes: "WeakSet[Any]" = WeakSet()


@atexit.register
def _close_passes() -> None:
    """Later, the modules that closing a video needs are gone."""
    for samples in list(_passes):
        with suppress(ValueError):  # Another thread is in it.
            samples.close()


class EpisodeDataset(ResumableDataset):
    """Shuffled steps, with history and action chunks, straight from episodes. See docs/training.md."""

    _kind = "an EpisodeDataset"

    def __init__(
        self,
        source: _Source | Sequence[_Source],
        *,
        recipe: _Path | None = None,
        config: str | Sequence[str] | None = None,
        split: str = "train",
        where: str | None = None,
        revision: str = "main",
        local_dir: _Path | None = None,
        cameras: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        size: Sequence[int] | None = None,
        crop: Sequence[int] | None = None,
        history: int = 1,
        horizon: int = 16,
        action: str = "joint_pos",
        state: str = "joints",
        preset: str | None = None,
        transforms: Sequence[str | Mapping[str, Any]] = (),
        paraphrase: bool = False,
        grasp_weight: float = 1.0,
        depth: bool = False,
        intrinsics: bool = False,
        poses: bool = False,
        weights: Sequence[float] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        memory: int | str = "1GB",
        cache: int | str = "20GB",
        cache_dir: _Path | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: Even = None,
        epochs: int | None = 1,
        on_error: OnError = "raise",
        stats_episodes: int | None = 500,
    ) -> None:
        given = {name: each.item() if isinstance(each, np.generic) else each for name, each in locals().items()}
        sources = [source] if isinstance(source, str | os.PathLike | Mapping) else list(source)
        self._require(bool(sources), "`source` is empty. Give at least one.")
        super().__init__(len(sources), weights, rank, world_size, even, epochs, on_error)
        samples = checked(SampleOptions, {name: given[name] for name in SampleOptions.model_fields})
        self._reading = reading = checked(ReadingOptions, {name: given[name] for name in ReadingOptions.model_fields})
        common = {name: given[name] for name in RootOptions.model_fields if name in given}
        options = [
            checked(RootOptions, common | ({**each} if isinstance(each, Mapping) else {"path": each}))
            for each in sources
        ]

        packages = PackageCache(Path(reading.cache_dir or usual_cache_dir()).expanduser().absolute(), reading.cache)
        # Left alone, a repo is not read before its first batch. Shares and even ranks need to know its length.
        needs_lengths = len(sources) > 1 or isinstance(even, str)
        self._shapers, rows, layouts = [], [], []
        for each in options:
            shaper = Shaper(root := _open_root(each, samples, packages, needs_lengths), each, samples)
            self._require(
                len(root.sizes) > 0, f"{root.name} has no valid episode that fits `config`, `split` and `where`."
            )
            trial = tried(shaper) if needs_lengths or not isinstance(root, RepoRoot) else None
            example, stretching = (trial.example, trial.steps_per_tick) if trial else (None, 1)
            sizes = root.sizes if stretching == 1 else np.rint(root.sizes * stretching).astype(np.int64).clip(1)
            rows.append(Row(sizes, lane_bytes(example, each, samples, reading.memory), root.cached_units, stretching))
            layouts += [example.layout] if example else []
            self._shapers.append(shaper)
        for layout in layouts[1:]:
            layouts[0].require_same(layout, ALIKE)

        plan = self._plan([int(row.sizes.sum()) for row in rows], reading.seed)
        self._order = Order(rows, plan.quotas, reading.shuffle, weights is not None, plan.seed, reading.memory)
        self._follow(
            EpisodeStream(plan, self._order, self._shapers, layouts[0] if layouts else None),
            episodes=fingerprint([shaper.identity for shaper in self._shapers]),
            shuffle=reading.shuffle,
            open_episodes=[[reading.memory // row.lane_bytes, row.cached_units] for row in rows],
        )

    def __iter__(self) -> Iterator[Sample]:
        _passes.add(samples := super().__iter__())
        return samples

    def __len__(self) -> int:
        """This rank's steps in an epoch. Without `even`, it counts damaged ones, and estimates what transforms do."""
        if self._stream.plan.per_rank is None and any(row.cached_units is not None for row in self._order.rows):
            raise TypeError("No manifest says how many steps a repo has. To fix an epoch's length, give `even`.")
        return super().__len__()

    @cached_property
    def stats(self) -> dict[str, dict[str, Any]]:
        """For `state` and `action`: `mean`, `std`, `min`, `max` and quantiles, each by dimension."""
        return stats_of(self._order, self._shapers, self._reading.stats_episodes)

    @property
    def action_names(self) -> tuple[str, ...]:
        return self._layout.action_names

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._layout.state_names

    @property
    def fps(self) -> float:
        return self._layout.fps

    @cached_property
    def _layout(self) -> Layout:
        return tried(self._shapers[0]).example.layout


def _open_root(options: RootOptions, samples: SampleOptions, cache: PackageCache, needs_length: bool) -> Root:
    path = Path(os.path.expanduser(options.path)).absolute()  # noqa: PTH111 (Path raises for an unknown ~user)
    if options.recipe or ((path / "recipes").is_dir() and (path / "state").is_dir()):
        from molmo_assets.loaders.episodes.recipe import RecipeRoot  # It imports much of the pipeline.

        return RecipeRoot(path, options, needs_depth=samples.depth)
    if path.is_dir():
        return FolderRoot(path, options)
    if re.fullmatch(REPO_ID, options.path):
        try:
            return RepoRoot(options.path, options, cache, needs_length=needs_length)
        except FatalError as error:
            raise FatalError(f"There is no folder {path}, so it was taken for a repo. {error}") from None
    raise UsageError(f"EpisodeDataset: {options.path} is neither a folder nor a repo id such as allenai/molmobot-data.")
