"""`RadymDataset`: any frames of any view of a Radym collection."""

import operator
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, UsageError, suggest
from molmo_assets.loaders.radym.fields import Field, custom_field, open_timeline, standard_fields
from molmo_assets.loaders.radym.index import EACH_VIEW_ALONE, Video, list_videos, require_distinct_keys
from molmo_assets.sources.radym.reader import Reader
from molmo_assets.sources.radym.storage import Storage, location_of

_Location = str | os.PathLike[str]
_DEFAULT_FIELDS = ("rgb", "world_from_camera", "intrinsics")
_LABELS = ("__key__", "view", "frames")


class RadymDataset:
    """The videos below `root`, a folder or an `s3://` URL, as dicts of numpy arrays.

    `read` gives any frames of any view. `dataset[i]` gives `fields` of video i's first view: every
    `frame_stride`th frame, or `window` of them from a start that `seed` and `set_epoch` choose. The
    arguments from `filter_list_path` to `camera_path` are those of Lyra's reader. See docs/radym.md.
    """

    def __init__(
        self,
        root: _Location,
        *,
        fields: str | Sequence[str] | None = None,
        window: int | None = None,
        frame_stride: int = 1,
        seed: int = 0,
        filter_list_path: _Location | None = None,
        num_views: int | None = None,
        start_view_idx: int | None = None,
        depth_folder: str = "depth",
        custom_folders: Sequence[str] | None = None,
        custom_fields: Sequence[str] | None = None,
        depth_path: _Location | None = None,
        camera_path: _Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        max_open_files: int = 32,
    ) -> None:
        _require_counts(frame_stride=frame_stride, max_open_files=max_open_files)
        _require_counts(window=1 if window is None else window)
        _require_counts(num_views=1 if num_views in (None, EACH_VIEW_ALONE) else num_views)
        depth_root, camera_root = (None if path is None else location_of(path) for path in (depth_path, camera_path))
        standard = standard_fields(depth_folder, depth_root, camera_root)
        custom = _custom(_listed(custom_folders), _listed(custom_fields), taken={*standard, *_LABELS})
        self._known = standard | custom
        self._fields = self._chosen((*_DEFAULT_FIELDS, *custom) if fields is None else fields)
        self._window, self._stride, self._seed, self._epoch = window, frame_stride, seed, 0
        storage = Storage(dict(storage_options or {}))
        self._reader = Reader(storage, int(max_open_files))
        filter_list = None if filter_list_path is None else os.fspath(filter_list_path)
        with _plain_errors(UsageError):
            self._videos = list_videos(storage, location_of(root), filter_list, num_views, start_view_idx)
        if depth_root or camera_root:
            require_distinct_keys(self._videos, "depth_path" if depth_root else "camera_path")

    def __len__(self) -> int:
        return len(self._videos)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[video] for video in range(len(self)))

    def __getitem__(self, video: int) -> dict[str, Any]:
        name, count = self._video(video).name, self.num_frames(video)
        if self._window is None:
            return self.read(video, range(0, count, self._stride))
        span = (self._window - 1) * self._stride + 1
        if span > count:
            advice = "Shorten the window, or leave the video out with filter_list_path."
            raise MolmoAssetsError(f"{name} has {count} frames, but a window spans {span}. {advice}")
        start = random.Random(f"{self._seed}/{self._epoch}/{name}").randrange(count - span + 1)
        return self.read(video, range(start, start + span, self._stride))

    def set_epoch(self, epoch: int) -> None:
        """Moves every window. Call it before a DataLoader starts its workers."""
        self._epoch = epoch

    def num_videos(self) -> int:
        return len(self)

    def num_views(self, video: int) -> int:
        return len(self._video(video).views)

    def views(self, video: int) -> list[int]:
        """The numbers of the video's views, which are the names of their folders."""
        return list(self._video(video).views)

    def num_frames(self, video: int, view: int | None = None) -> int:
        location = _file(self._video(video), self._view(video, view), self._known["rgb"])
        with _plain_errors(MolmoAssetsError):
            return len(self._reader.kept(open_timeline, location).times)

    def read(
        self,
        video: int,
        frames: Iterable[int] | None = None,
        view: int | None = None,
        fields: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """`frames` may come in any order, and repeat. By default: all frames, the first view, the set's fields."""
        found, view = self._video(video), self._view(video, view)
        chosen = self._fields if fields is None else self._chosen(fields)
        numbers = _frame_numbers(range(self.num_frames(video, view)) if frames is None else frames)
        sample = dict(zip(_LABELS, (found.key, view, np.array(numbers, np.int64)), strict=True))
        with _plain_errors(MolmoAssetsError):
            return sample | {name: f.read(self._reader, _file(found, view, f), numbers) for name, f in chosen.items()}

    def close(self) -> None:
        """Closes the files that are open. A later read opens them again."""
        self._reader.close()

    def _video(self, video: int) -> Video:
        if not -len(self) <= video < len(self):
            raise IndexError(f"There is no video {video}: the data set has {len(self)}.")
        return self._videos[video]

    def _view(self, video: int, view: int | None) -> int:
        found = self._video(video)
        if view is not None and view not in found.views:
            raise UsageError(f"{found.name} has no view {view!r}, only {list(found.views)}.")
        return found.views[0] if view is None else int(view)

    def _chosen(self, fields: str | Sequence[str]) -> dict[str, Field]:
        for name in _listed(fields):
            if name not in self._known:
                raise UsageError(f"fields: there is no '{name}'. {suggest(str(name), self._known)}")
        return {name: self._known[name] for name in _listed(fields)}


def _require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise UsageError(f"{name} must be a whole number above 0, not {count!r}.")


def _file(video: Video, view: int, field: Field) -> str:
    return f"{video.view_folder(view, field.other_root)}/{field.folder}/{video.key}{field.suffix}"


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _custom(folders: list[str], names: list[str], taken: set[str]) -> dict[str, Field]:
    names = names or folders
    if len(names) != len(folders) or len(set(names) - taken) != len(names):
        raise UsageError(f"custom_fields must give a new name to each of custom_folders: {names} for {folders}.")
    return dict(zip(names, map(custom_field, folders), strict=True))


def _frame_numbers(frames: Iterable[int]) -> list[int]:
    try:
        numbers = [operator.index(frame) for frame in frames]
    except TypeError:
        numbers = []
    if not numbers or min(numbers) < 0:
        raise UsageError(f"frames must be a list of one or more whole numbers from 0 up, not {frames!r}.")
    return numbers


@contextmanager
def _plain_errors(kind: type[MolmoAssetsError]) -> Iterator[None]:
    """A DataLoader rebuilds a worker's error from its text alone, which a BadEpisode does not allow."""
    try:
        yield
    except BadEpisode as why:
        raise kind(why.sentence) from None
