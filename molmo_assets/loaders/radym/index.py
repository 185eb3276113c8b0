"""Which videos a `RadymDataset` holds, and where their views lie."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from molmo_assets.core.errors import Reason, UsageError
from molmo_assets.sources.radym.layout import Tree, below, find_trees, view_number
from molmo_assets.sources.radym.storage import Storage, is_url, reading

EACH_VIEW_ALONE = -1


@dataclass(frozen=True, slots=True)
class Video:
    key: str
    name: str
    """Unlike the key, no other video has it."""
    folder: str
    """Of the numbered views, or of the only one."""
    views: Sequence[int]
    is_multi_view: bool

    def view_folder(self, view: int, other_root: str | None = None) -> str:
        folder = other_root or self.folder
        return f"{folder}/{view}" if self.is_multi_view else folder


def list_videos(
    storage: Storage, root: str, filter_list: str | None, num_views: int | None, start_view_idx: int | None
) -> list[Video]:
    listed = None if filter_list is None else _read_list(storage, root, filter_list)
    videos, found = [], 0
    for tree, keys in find_trees(storage, root, join_views=num_views != EACH_VIEW_ALONE):
        found += len(keys)
        if chosen := [key for key in keys if listed is None or key in listed or tree.clip_name(key) in listed]:
            place = _place(storage, below(root, tree.folder), tree, num_views, start_view_idx)
            videos += [Video(key, tree.clip_name(key), *place) for key in chosen]
    if not found:
        raise UsageError(f"{root} holds no rgb/<key>.mp4 at any depth. Give the folder of a Radym collection.")
    if not videos:
        raise UsageError(f"{filter_list} names none of the {found} videos in {root}. Give one key a line.")
    return videos


def require_distinct_keys(videos: Sequence[Video], argument: str) -> None:
    """A separate root is searched by key alone, so two videos with one key would get the same file."""
    key, count = Counter(video.key for video in videos).most_common(1)[0]
    if count > 1:
        names = " and ".join([video.name for video in videos if video.key == key][:2])
        raise UsageError(f"{argument} cannot tell {names} apart. Make a data set for each folder.")


def _read_list(storage: Storage, root: str, given: str) -> set[str]:
    location = given if is_url(given) or given.startswith("/") else f"{root}/{given}"
    with reading(location, Reason.ROW_UNREADABLE):
        lines = storage.read(location).decode("utf-8-sig").splitlines()
    return {line.strip().removesuffix(".mp4") for line in lines}


def _place(
    storage: Storage, folder: str, tree: Tree, num_views: int | None, start: int | None
) -> tuple[str, Sequence[int], bool]:
    """A video's `folder`, `views` and `is_multi_view`."""
    found = tree.views
    if not tree.is_multi_view:
        parent, _, name = folder.rpartition("/")
        is_numbered = view_number(name) is not None
        if num_views in (None, EACH_VIEW_ALONE) or (num_views == 1 and not is_numbered):
            if is_numbered and num_views is None and start not in (None, found[0]):
                raise UsageError(f"{folder} is not view {start}. Give its parent as the root, or give num_views.")
            return folder, found if start is None or is_numbered else (start,), False
        if not is_numbered:
            raise UsageError(f"{folder} is a single view, but num_views is {num_views}. Leave num_views out.")
        # The root is one view's folder, and the others lie beside it.
        folder, found = parent, tuple(sorted(n for n in map(view_number, storage.entries(parent)) if n is not None))
    first = tree.views[0] if start is None else start
    views = range(first, first + num_views) if num_views else (first, *(view for view in found if view > first))
    if missing := [view for view in views if view not in found]:
        raise UsageError(f"{folder} has no view {missing[0]}, only {list(found)}. Check num_views and start_view_idx.")
    return folder, views, True
