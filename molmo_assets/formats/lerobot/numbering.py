"""Gives the shards' episodes their numbers and public files. A ledger keeps the order, so additions only append."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa

from molmo_assets.core.digests import checksum_of, fingerprint
from molmo_assets.core.errors import UsageError
from molmo_assets.core.stats import Summary
from molmo_assets.formats.base import Finished, Group
from molmo_assets.formats.lerobot import groot, metadata, schema
from molmo_assets.formats.lerobot.shards import video_name
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.files import link, replacing
from molmo_assets.io.parquet import read_table, table_writer, write_tables
from molmo_assets.recipe.settings import Export

LEDGER = "meta/molmo_assets_ledger.json"
_SPARE_FRAMES = (
    "Some of its videos are from release 0.2, with spare frames. LeRobot trains on them, but its merge, upgrade and "
    "streaming fail. To convert them anew, give the export another `name`."
)
_ONE_LIST = schema.EPISODES_PATH.format(chunk_index=0, file_index=0)
"""For `like`. LeRobot's merge joins several such files, but rows still name them, so later edits fail."""
_V2_LISTS = ("meta/episodes.jsonl", "meta/episodes_stats.jsonl")


@dataclass(frozen=True)
class _Numbered:
    """An episode of a pack, with its place in the data set."""

    facts: dict[str, Any]
    index: int
    task: int
    first_row: int
    row_in_pack: int
    frame_in_video: int


def finish(group: Group, version: str, settings: Export) -> Finished:
    packs = {pack.facts["home"]: pack.samples for pack in group.packs()}
    features = _same_features(group, (pack.facts for pack in group.packs()))
    ledger = read_document(group.folder / LEDGER) or {"generation": 0, "packs": {}, "files": 0, "written": {}}
    published = set(ledger["packs"])
    # A file number is never used twice, so a job that is running never finds other episodes in a video.
    order = {home: position for home, position in ledger["packs"].items() if home in packs}
    if group.is_ordered and list(order) != list(packs)[: len(order)]:
        order = {}
    is_renumbered = published != order.keys()
    added = [home for home in packs if home not in order]
    order |= {home: position for position, home in enumerate(added, ledger["files"])}
    numbers = {"packs": order, "files": ledger["files"] + len(added)}
    is_new_generation = is_renumbered or ledger.get("version", version) != version
    if settings.preset == "groot" and (added or is_new_generation):
        (group.folder / groot.OWN_STATS).unlink(missing_ok=True)
    # Only earlier releases fill and use `written`. It stays while the numbers do, so that an upgrade alters no file.
    written = {} if added or is_new_generation else ledger["written"]
    ledger = {"generation": ledger["generation"] + is_new_generation, "version": version, **numbers, "written": written}
    if is_new_generation:  # Stored first: from here on, files no longer hold what the old ledger says.
        write_document(group.folder / LEDGER, ledger)

    videos = [key for key, feature in features.items() if feature["dtype"] == "video"]
    has_one_list = bool(settings.like) and version == "3.0"
    writer = _Writer(group, version, videos, lists_each_pack=version == "3.0" and not has_one_list)
    numbered = order.values() if version == "3.0" else range(sum(packs.values()))
    group.announce(name for number in numbered for name in _files_of(version, number, videos))
    group.announce([_ONE_LIST] * has_one_list)
    with ExitStack() as stack:
        one_list = None
        paths = [stack.enter_context(replacing(group.folder / name)) for name in _V2_LISTS if version == "2.1"]
        lists = [stack.enter_context(path.open("wb")) for path in paths]
        for home, position in order.items():
            writer.link_videos(home, position, packs[home], were_linked=home in published)
            episodes = writer.add_rows(home, position)
            if has_one_list:
                table = writer.listing(episodes(), position, listed_in=0)
                one_list = one_list or stack.enter_context(table_writer(group.folder / _ONE_LIST, table.schema))
                one_list.add(table)
            elif version == "2.1":
                _list_apart(episodes(), *lists)
    totals = metadata.Totals(writer.episodes, writer.rows, list(writer.tasks))
    described = metadata.write(group, version, features, totals, settings)
    write_document(group.folder / LEDGER, ledger)
    listings = [*_V2_LISTS[: len(paths)], *[_ONE_LIST] * has_one_list]
    warnings = _warnings(group) + [_SPARE_FRAMES] * any("columns" not in pack.facts for pack in group.packs())
    firsts = dict(zip(order, accumulate(map(packs.__getitem__, order), initial=0), strict=False))

    def place_of(pack: Mapping[str, Any], position: int) -> tuple[str, int]:
        index = firsts[pack["home"]] + position
        return next(_files_of(version, order[pack["home"]] if version == "3.0" else index, [])), index

    facts = {"generation": ledger["generation"], "version": version}
    return Finished(dict.fromkeys([*described, *listings, LEDGER]), facts, warnings, place_of)


def _place(version: str, number: int) -> dict[str, int]:
    """`number` is a file's in 3.0, and an episode's in 2.1."""
    chunk, file = divmod(number, schema.CHUNK)
    if version == "3.0":
        return {"chunk_index": chunk, "file_index": file}
    return {"episode_chunk": chunk, "episode_index": number}


def _files_of(version: str, number: int, video_keys: list[str]) -> Iterator[str]:
    paths, place = schema.PATHS[version], _place(version, number)
    yield paths["data_path"].format(**place)
    yield from (paths["video_path"].format(video_key=key, **place) for key in video_keys)
    if version == "3.0":
        yield schema.EPISODES_PATH.format(**place)


def _warnings(group: Group) -> list[str]:
    true_fps = group.kind["fps"][0]
    off = abs(schema.declared_fps(true_fps) / true_fps - 1)
    rounding = f"{true_fps:.4g} fps is declared as {schema.declared_fps(true_fps)}, so timestamps are {off:.0%} off"
    return [f"{rounding}. Another frame_stride may fit a whole rate better."] if off > 0.02 else []


def _same_features(group: Group, packs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    each = (schema.features(group.kind, pack) for pack in packs)
    kinds = {frozenset(f"{key} {feature['shape']}" for key, feature in own.items()): own for own in each}
    if len(kinds) > 1:
        shared = frozenset.intersection(*kinds)
        apart = sorted(", ".join(sorted(kind - shared)) or "neither" for kind in kinds)
        raise UsageError(
            f"A LeRobot data set has one set of features, but these episodes have: {'; and '.join(apart)}. "
            "Give the export a `resize`, or remove `depth` or `features`."
        )
    return next(iter(kinds.values()))


class _Writer:
    """Takes the packs in their order. One whose files stand as they should is not opened."""

    def __init__(self, group: Group, version: str, video_keys: list[str], *, lists_each_pack: bool) -> None:
        self.group, self.version, self.video_keys, self.lists_each_pack = group, version, video_keys, lists_each_pack
        self.paths, self.fps = schema.PATHS[version], schema.declared_fps(group.kind["fps"][0])
        self.episodes = self.rows = 0
        self.tasks: dict[str, int] = {}
        self._so_far = fingerprint(version, video_keys, lists_each_pack, self.fps, group.kind.get("index_stats"))
        """Of all that a pack's numbers depend on."""

    def link_videos(self, home: str, position: int, episodes: int, *, were_linked: bool) -> None:
        """Call it before `add_rows`."""
        numbers = [position] if self.version == "3.0" else range(self.episodes, self.episodes + episodes)

        def link_all() -> Finished:
            finished = Finished()
            for in_pack, number in enumerate(numbers):
                for key in self.video_keys:
                    private = f"{home}/{video_name(key, in_pack)}"
                    public = self.paths["video_path"].format(video_key=key, **_place(self.version, number))
                    source, target = self.group.path_of(private), self.group.folder / public
                    finished.files[public] = checksum = self.group.checksum_of(private)
                    # The two were one file, so whatever made someone delete the public one is still in the other.
                    if were_linked and not target.exists() and checksum_of(source) != checksum:
                        raise damage_in(source)
                    link(source, target, or_else="copy")
            return finished

        # A pack that is converted again, or copied, has new files under the same names.
        found = self.group.path_of(f"{home}/rows.parquet").stat()
        inputs = self.version, self.video_keys, numbers[0], found.st_ino, found.st_mtime_ns
        self.group.keep_batch(f"{home}/videos", inputs, link_all)

    def add_rows(self, home: str, position: int) -> Callable[[], list[_Numbered]]:
        """Returns what reads its episodes."""
        index, row = self.episodes, self.rows
        episodes = cache(lambda: list(self._number(home, index, row)))
        sources = [self.group.checksum_of(f"{home}/{name}") for name in ("rows.parquet", "episodes.json")]
        self._so_far = fingerprint(self._so_far, position, sources)
        facts = self.group.keep_batch(f"{home}/rows", self._so_far, lambda: self._write(home, position, episodes()))
        for task in facts["tasks"]:
            self.tasks.setdefault(task, len(self.tasks))
        self.episodes, self.rows = index + facts["episodes"], row + facts["rows"]
        return episodes

    def _number(self, home: str, first_index: int, first_row: int) -> Iterator[_Numbered]:
        path = self.group.path_of(f"{home}/episodes.json")
        if (stored := read_document(path)) is None:
            raise damage_in(path)
        row = frame = 0
        for index, facts in enumerate(stored["episodes"], first_index):
            task = self.tasks.setdefault(facts["task"], len(self.tasks))
            yield _Numbered(facts, index, task, first_row + row, row, frame)
            # A video from release 0.2 also holds the frames that have no action.
            row, frame = row + facts["length"], frame + facts["video_frames"]

    def _write(self, home: str, position: int, episodes: list[_Numbered]) -> Finished:
        if checksum_of(path := self.group.path_of(name := f"{home}/rows.parquet")) != self.group.checksum_of(name):
            raise damage_in(path)
        rows = read_table(path)
        by_number = {position: episodes} if self.version == "3.0" else {each.index: [each] for each in episodes}
        tables = {
            self.paths["data_path"].format(**_place(self.version, number)): self._numbered_rows(rows, own)
            for number, own in by_number.items()
        }
        if self.lists_each_pack:
            tables[schema.EPISODES_PATH.format(**_place("3.0", position))] = self.listing(episodes, position, position)
        for name, table in tables.items():
            write_tables(self.group.folder / name, [table], table.schema)
        tasks = list(dict.fromkeys(each.facts["task"] for each in episodes))
        counts = {"episodes": len(episodes), "rows": sum(each.facts["length"] for each in episodes)}
        return Finished(dict.fromkeys(tables), {"tasks": tasks, **counts})

    def listing(self, episodes: list[_Numbered], position: int, listed_in: int) -> pa.Table:
        own = {f"meta/episodes/{name}": number for name, number in _place("3.0", listed_in).items()}
        table = pa.Table.from_pylist([self._episode_row(each, _place("3.0", position)) | own for each in episodes])
        # Where no episode records `success`, its type could not be inferred, and would differ between files.
        return table.set_column(table.column_names.index("success"), "success", table["success"].cast(pa.bool_()))

    def _episode_row(self, episode: _Numbered, place: dict[str, int]) -> dict[str, Any]:
        length = episode.facts["length"]
        row = _described(episode) | {
            "dataset_from_index": episode.first_row,
            "dataset_to_index": episode.first_row + length,
        }
        for owner in ("data", "meta/episodes", *(f"videos/{key}" for key in self.video_keys)):
            row |= {f"{owner}/{name}": number for name, number in place.items()}
        for key in self.video_keys:
            row[f"videos/{key}/from_timestamp"] = episode.frame_in_video / self.fps
            row[f"videos/{key}/to_timestamp"] = (episode.frame_in_video + length) / self.fps
        stats = episode.facts["stats"] | _stats_of_numbers(episode, self.group.kind.get("index_stats", ()))
        return row | {f"stats/{name}/{stat}": value for name in stats for stat, value in stats[name].items()}

    def _numbered_rows(self, rows: pa.Table, episodes: list[_Numbered]) -> pa.Table:
        lengths = [episode.facts["length"] for episode in episodes]
        table = rows.slice(episodes[0].row_in_pack, sum(lengths))
        frames = np.concatenate([np.arange(length) for length in lengths])
        columns = {
            "timestamp": (frames / self.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.repeat([episode.index for episode in episodes], lengths),
            "index": episodes[0].first_row + np.arange(len(frames)),
            "task_index": np.repeat([episode.task for episode in episodes], lengths),
        }
        return pa.table({column: table[column] for column in table.column_names} | columns)


def _list_apart(episodes: list[_Numbered], listing: IO[bytes], stats: IO[bytes]) -> None:
    for episode in episodes:
        listing.write(orjson.dumps(_described(episode)) + b"\n")
        stats.write(orjson.dumps({"episode_index": episode.index, "stats": episode.facts["stats"]}) + b"\n")


def _stats_of_numbers(episode: _Numbered, wanted: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For `like`. LeRobot's merge shifts these, and fails on a data set in which only some episodes have them."""
    length, found = episode.facts["length"], {}
    numbers: dict[str, Any] = {
        "index": episode.first_row + np.arange(length),
        "episode_index": episode.index,
        "task_index": episode.task,
    }
    for name, values in numbers.items() if wanted else ():
        stats = schema.stats_of(Summary.of(np.reshape(values, (-1, 1))), length, is_video=False)
        found[name] = {stat: value for stat, value in stats.items() if stat in wanted}
    return found


def _described(episode: _Numbered) -> dict[str, Any]:
    own = {name: episode.facts[name] for name in ("length", "episode_id", "success", "step_ms")}
    return {"episode_index": episode.index, "tasks": [episode.facts["task"]], **own}
