"""Finds the clips of a collection, and names their files."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from molmo_assets.core.errors import UsageError, require_utf8_folder
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.io.file_names import escaped
from molmo_assets.sources.packages import SPLITS, natural_order
from molmo_assets.sources.radym.storage import Storage, is_url, location_of

CONFIG = "radym"
EXTENSIONS = {
    "rgb": "mp4",
    "pose": "npz",
    "intrinsics": "npz",
    "caption": "txt",
    "depth": "zip",
    "mask": "zip",
    "flow": "zip",
}
"""Of the fields that make an episode."""
_FIELD_FOLDERS = {*EXTENSIONS, "object_info", "latent"}


def view_number(folder_name: str) -> int | None:
    """`007` is no view: a reader looks for view 7 in `7`."""
    return int(folder_name) if re.fullmatch(r"0|[1-9][0-9]*", folder_name) else None


@dataclass(frozen=True, slots=True)
class Tree:
    """A folder of numbered views, or the folder of a single view."""

    folder: PurePosixPath
    """Below the collection's root."""
    views: tuple[int, ...]
    is_multi_view: bool

    def view_folder(self, view: int) -> PurePosixPath:
        return self.folder / str(view) if self.is_multi_view else self.folder

    def clip_name(self, key: str) -> str:
        """`drives/views/<key>`, or `drives/rgb/<key>` in a single view. No two clips of a root share one."""
        return str(self.folder / key if self.is_multi_view else self.folder / "rgb" / key)


def below(root: str, relative: PurePosixPath) -> str:
    return "/".join((root, *relative.parts))


def find_trees(
    storage: Storage, root: str, *, join_views: bool = True, passing_over: frozenset[str] = frozenset()
) -> Iterator[tuple[Tree, list[str]]]:
    """Each tree with its keys, in a fixed order. A key that any view has a video for is a key of the tree."""

    def walk(folder: PurePosixPath, above: frozenset[str]) -> Iterator[tuple[Tree, list[str]]]:
        location = below(root, folder)
        if (real := location if is_url(location) else os.path.realpath(location)) in above:
            return
        entries = storage.entries(location)
        trees = [_single_view(root, folder)] if entries.get("rgb") else []
        views = _views_among(storage, location, entries) if join_views else ()
        for tree in [*trees, Tree(folder, views, True)] if views else trees:
            yield tree, _keys(storage, root, tree)
        done = {*map(str, views), *(_FIELD_FOLDERS if trees else ())}
        for name in _in_order({name for name, is_folder in entries.items() if is_folder} - done):
            yield from walk(folder / name, above | {real})

    return walk(PurePosixPath(), passing_over)


def _single_view(root: str, folder: PurePosixPath) -> Tree:
    return Tree(folder, (view_number(below(root, folder).rpartition("/")[2]) or 0,), False)


def _views_among(storage: Storage, location: str, entries: Mapping[str, bool]) -> tuple[int, ...]:
    numbers = (view_number(name) for name, is_folder in entries.items() if is_folder)
    return tuple(sorted(n for n in numbers if n is not None and storage.entries(f"{location}/{n}").get("rgb")))


def _keys(storage: Storage, root: str, tree: Tree) -> list[str]:
    listings = (storage.entries(below(root, tree.view_folder(view) / "rgb")) for view in tree.views)
    files = (name for entries in listings for name, is_folder in entries.items() if not is_folder)
    return _in_order({name.removesuffix(".mp4") for name in files if name.endswith(".mp4")})


def _in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (natural_order(name), name))


@dataclass(frozen=True)
class RadymClip:
    """One key in every view of its tree, in a folder on this machine."""

    root: Path
    tree: Tree
    key: str

    @property
    def name(self) -> str:
        """With the root, all that `clip_at` needs."""
        return self.tree.clip_name(self.key)

    @property
    def views(self) -> dict[str, Path]:
        """Each view's folder, by camera name."""
        return {str(view): self.root / self.tree.view_folder(view) for view in self.tree.views}

    @property
    def episode_key(self) -> EpisodeRef:
        """The split is the nearest folder named for one: below the root, or else the one that holds the views."""
        holder = next((name for name in self.root.parts[::-1] if name != "views" and view_number(name) is None), "")
        split = next((name for name in (*self.tree.folder.parts[::-1], holder) if name in SPLITS), "train")
        return EpisodeRef(CONFIG, split, 0, self.name, "", 0)

    def about(self, sentence: str) -> str:
        return f"{self.name}: {sentence}"

    def path(self, camera: str, field: str) -> Path:
        return self.views[camera] / field / f"{self.key}.{EXTENSIONS[field]}"

    def files(self) -> list[Path]:
        """Those that exist, of all that its episode is read from."""
        return [path for camera in self.views for field in EXTENSIONS if (path := self.path(camera, field)).exists()]


def find_clips(root: Path, passing_over: frozenset[Path] = frozenset()) -> Iterator[RadymClip]:
    """Every clip below `root`, a tree at a time and in a fixed order. Linked folders are followed."""
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Give a folder that holds Radym clips, as in views/0/rgb/<key>.mp4.")
    root = Path(location_of(root))
    require_utf8_folder(root)
    return (
        RadymClip(root, replace(tree, folder=PurePosixPath(escaped(str(tree.folder)))), escaped(key))
        for tree, keys in find_trees(Storage(), str(root), passing_over=frozenset(map(str, passing_over)))
        for key in keys
    )


def clip_at(root: Path, name: str) -> RadymClip:
    """The clip with this name, without listing any other."""
    location, path = location_of(root), PurePosixPath(name)
    if path.parent.name == "rgb":
        return RadymClip(Path(location), _single_view(location, path.parent.parent), path.name)
    storage, folder = Storage(), below(location, path.parent)
    views = _views_among(storage, folder, storage.entries(folder)) if storage.exists(folder) else ()
    return RadymClip(Path(location), Tree(path.parent, views, True), path.name)
