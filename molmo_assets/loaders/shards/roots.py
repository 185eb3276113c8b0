"""Finds the shards of a root, and how many samples each holds."""

import io
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError, suggest
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.formats.description import EPISODES_FILE, PER_PIXEL_KEYS
from molmo_assets.formats.registry import format_version
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.io.storage import Location
from molmo_assets.io.tars import Damage, data_members, is_litter, open_tar

Root = str | os.PathLike[str] | Mapping[str, Any]
_WDINFO = "wdinfo.json"
_FIELDS = ("path", "keys", "endpoint", "credentials")
_log = logging.getLogger("molmo_assets")


@dataclass(frozen=True)
class ShardTar:
    folder: Location
    name: str
    samples: int
    keys: tuple[str, ...] | None
    """None stands for all that a window has."""
    is_paired: bool
    """Whether each key has a tar of its own. If not, one tar holds windows."""

    def tars(self) -> list[Location]:
        return (
            [self.folder / key / self.name for key in self.keys or ()] if self.is_paired else [self.folder / self.name]
        )


class _Count(NamedTuple):
    samples: int
    room: int = 0
    """How many more may lie under zeros."""


def find_shards(root: Root, keys: Sequence[str] | None) -> list[ShardTar]:
    fields: dict[str, Any] = dict(root) if isinstance(root, Mapping) else {"path": root}
    for name in fields.keys() - set(_FIELDS):
        raise UsageError(f"A root has no field '{name}'. {suggest(name, _FIELDS)}")
    if not isinstance(fields.get("path"), str | os.PathLike):
        raise UsageError("A root is a path, a URL, or a mapping with one of those as its `path`.")
    if not isinstance(fields.get("credentials") or {}, Mapping):
        raise UsageError("A root's `credentials` are a mapping, such as {'key': ..., 'secret': ...}.")
    place = Location.of(fields["path"], fields.get("endpoint"), fields.get("credentials"))
    keys = keys if fields.get("keys") is None else fields["keys"]
    chosen = None if keys is None else (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
    if chosen == ():
        raise UsageError(f"{place}: `keys` is empty. Name some, or leave it out to read all.")
    try:
        shards = [shard for shard in _shards_at(place, chosen) if shard.samples]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise MolmoAssetsError(f"{place}: its metadata is damaged ({error!r}). Copy or export it again.") from None
    if not shards:
        raise UsageError(f"{place} holds no samples. Give another root.")
    return shards


def _shards_at(place: Location, keys: tuple[str, ...] | None) -> list[ShardTar]:
    if place.name == EXPORT_FILE:
        place = place.parent
    if export := _document(place / EXPORT_FILE) if not place.name.endswith(".json") else None:
        return _of_export(place, export, export["groups"], keys)
    file = place if place.name.endswith(".json") else place / _WDINFO
    if wdinfo := _document(file):
        return _of_wdinfo(file, wdinfo, keys, _counts_above(file.parent) if "format_version" in wdinfo else {})
    export = _document(place.parent / EXPORT_FILE)
    if export and (groups := [group for group in export["groups"] if group["folder"] == place.name]):
        return _of_export(place.parent, export, groups, keys)
    inside = ", ".join(place.children()[:6])
    raise UsageError(
        f"{place} has no {EXPORT_FILE} or {_WDINFO}; {f'it holds {inside}' if inside else 'there is nothing there'}. "
        f"Give the folder of one split of an export, or a {_WDINFO}."
    )


def _document(file: Location) -> dict[str, Any] | None:
    if (content := file.read()) is None:
        return None
    fields: dict[str, Any] = orjson.loads(content)
    layout = format_version(fields.get("format", ""))
    if fields.get("format_version", 0) > FORMAT_VERSION or fields.get("layout_version", 0) > layout:
        raise FatalError(f"{file} is from a later release. Upgrade molmo-assets.")
    return fields


def _of_export(
    folder: Location, export: dict[str, Any], groups: list[dict[str, Any]], keys: tuple[str, ...] | None
) -> list[ShardTar]:
    if not export["complete"]:
        _log.warning("%s is incomplete: %d shards were not ready.", folder, len(export["missing_shards"]))
    if export["format"] == "webdataset":
        return [
            ShardTar(folder / group["folder"], name, samples, keys, is_paired=False)
            for group in groups
            for name, samples in group["tars"].items()
        ]
    if export["format"] != "cosmos" or export["settings"]["layout"] == "folder":
        raise UsageError(
            f"{folder} is a {export['format']} export without tars. Export as cosmos or webdataset shards."
        )
    counts, shards, lacking = _counts(folder), [], []
    for file in (folder / group["folder"] / name for group in groups for name in group["wdinfo"]):
        if (wdinfo := _document(file)) is None:
            raise MolmoAssetsError(f"{file} is missing. Copy or export it again.")
        # By the export's list, so that a tree which is lost is an error and not a key less.
        within = f"{file.parent.url.removeprefix(folder.url).lstrip('/')}/"
        listed = (name.removeprefix(within) for name in export["files"] if name.startswith(within))
        trees = tuple(dict.fromkeys(name.partition("/")[0] for name in listed if "/" in name))
        try:
            shards += _of_wdinfo(file, wdinfo, keys or trees, counts)
        except UsageError as error:
            # Only some cameras have these. Any other key that is missing is a fault.
            if not (absent := [key for key in PER_PIXEL_KEYS if key in (keys or ()) and key not in trees]):
                raise
            lacking.append((file.parent, absent[0], error))
    for place, key, error_of_place in lacking:
        if not shards:
            raise error_of_place
        _log.warning("%s is left out, since its cameras have no %s.", place, key)
    return shards


def _counts(export: Location) -> dict[str, int]:
    """Samples by the URL of a cosmos export's video tar."""
    import pyarrow.parquet as pq

    if (content := (export / EPISODES_FILE).read()) is None:
        return {}
    table = pq.ParquetFile(io.BytesIO(content))
    batches = table.iter_batches(columns=["files"], use_threads=False)
    counts = Counter(file for batch in batches for file in batch["files"].flatten().to_pylist())
    return {(export / file).url: count for file, count in counts.items()}


def _counts_above(folder: Location) -> dict[str, int]:
    try:
        return _counts(folder.parent) or _counts(folder.parent.parent)
    except FatalError:  # The credentials may be good for this folder alone.
        return {}


def _of_wdinfo(
    file: Location, wdinfo: dict[str, Any], keys: tuple[str, ...] | None, known: Mapping[str, int]
) -> list[ShardTar]:
    names: list[str] = [name for name in wdinfo["data_list"] if not is_litter(name)]
    if not names:
        return []
    if len(set(names)) < len(names):
        raise MolmoAssetsError(f"{file} lists {Counter(names).most_common(1)[0][0]} twice. Remove one.")
    folder, sizes = _trees(file, wdinfo["root"], names, keys)
    for key in set(keys or ()) - sizes.keys():
        others = [name for name in folder.children() if name != file.name and not is_litter(name)]
        raise UsageError(f"{folder} has no tars for the key '{key}'. {suggest(key, others)}")
    keys, cheapest_first = keys or tuple(sizes), sorted(sizes, key=sizes.__getitem__)

    def count(name: str) -> _Count:
        listed = known.get((folder / "video" / name).url)
        return _Count(listed) if listed else _count([folder / key / name for key in cheapest_first])

    # chunk_size is only a hint, and ranks can share an epoch exactly only if they all know every count.
    with ThreadPoolExecutor(1 if folder.is_local else 16) as pool:
        counts = _with_lost_samples(file, wdinfo, list(pool.map(count, names)))
    return [ShardTar(folder, name, samples, keys, is_paired=True) for name, samples in zip(names, counts, strict=True)]


def _with_lost_samples(file: Location, wdinfo: dict[str, Any], counts: list[_Count]) -> list[int]:
    """A total may be a guess, so what it has too many counts as lost only where zeros could hide it."""
    total, chunk_size = (wdinfo.get(name) for name in ("total_key_count", "chunk_size"))
    found = [count.samples for count in counts]
    if not isinstance(total, int) or (lacking := total - sum(found)) <= 0:
        return found
    fullest = max(chunk_size, *found) if isinstance(chunk_size, int) else total
    for number, (samples, room) in enumerate(counts):
        lost = min(lacking, room, fullest - samples)
        found[number], lacking = samples + lost, lacking - lost
    if lacking and divmod(total, len(counts)) != (chunk_size, 0):  # The usual estimate: every tar is full.
        _log.warning(
            "%s states %d samples, but its tars hold %d. Unless that is an estimate, copy the set again.",
            file,
            total,
            sum(found),
        )
    return found


def _trees(
    file: Location, root: str, names: list[str], keys: tuple[str, ...] | None
) -> tuple[Location, dict[str, int]]:
    """The folder of the keys' trees, and the size of a tar in each. Tars beside the file win: it may have moved."""
    stated = root if "://" in root or file.is_local else "/".join([*file.url.split("/")[:3], root.lstrip("/")])
    folders = [file.parent, file.parent / root] if "://" not in root and root[:1] != "/" else [file.parent]
    if stated:
        is_same_kind = file.is_local or stated.startswith(f"{file.protocol}://")
        folders.append(Location.of(stated, file.endpoint, file.credentials if is_same_kind else None))
    for folder in folders:
        children = [name for name in folder.children() if not name.endswith(".json")]
        # Other keys show that this is the place, even if the wanted ones are misspelt.
        for candidates in filter(None, (keys, children)):
            sizes = {key: (folder / key / names[0]).size() or (folder / key / names[-1]).size() for key in candidates}
            if found := {key: size for key, size in sizes.items() if size}:
                return folder, found
    raise MolmoAssetsError(f"{file}: <key>/{names[0]} is neither beside it nor in {folders[-1]}. Correct its root.")


def _count(tars: list[Location]) -> _Count:
    """By the first tar that is whole. If none is, all that is lost counts as one damaged sample."""
    most = _Count(0)
    for location in tars:
        tar, count = open_tar(location), 0
        try:
            for _ in data_members(tar):
                count += 1
            if count:
                return _Count(count, tar.room_under_zeros)
            most = max(most, _Count(0, tar.room_under_zeros))
        except Damage:
            most = max(most, _Count(count + 1, tar.room_under_zeros))
        finally:
            tar.rest()
    return most
