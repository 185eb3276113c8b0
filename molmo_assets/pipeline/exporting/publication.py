"""Writes what lists one split of an export: export.json, episodes.parquet and the format's own metadata."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from molmo_assets.core.digests import Checksum, fingerprint
from molmo_assets.core.errors import DamageFound, MolmoAssetsError, Reason
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.core.stats import Summaries
from molmo_assets.engine.job import Job
from molmo_assets.formats.base import Finished, Group, Packed
from molmo_assets.formats.card import CARD_FILE, write_card
from molmo_assets.formats.description import (
    CONVENTIONS,
    EPISODES_FILE,
    EXPORTED_EPISODES,
    STATED_LENGTHS,
    TRANSFORMED_EPISODES,
    frames_of,
    meanings_of,
)
from molmo_assets.formats.grouping import EpisodeSchema, refuse_mixture
from molmo_assets.formats.registry import format_version, load_format
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.io.export_file import Files, encoded_files, read_description, write_export_file
from molmo_assets.io.parquet import table_writer
from molmo_assets.pipeline.exporting.fan_in_files import FanInFiles
from molmo_assets.pipeline.exporting.owned_files import is_private, note_published, place_of
from molmo_assets.pipeline.exporting.results import results_of
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.episode_list import read_episode_list
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.base import Terms


@dataclass
class _Contents:
    """What a group holds."""

    episodes: int = 0
    frames: int = 0
    bytes: int = 0
    tasks: Counter[str] = field(default_factory=Counter)
    objects: Counter[str] = field(default_factory=Counter)

    def add(self, episode: dict[str, Any], stride: int) -> None:
        self.episodes += 1
        self.frames += len(range(0, frames_of(episode), stride))
        self.tasks[episode["task_type"] or "unknown"] += 1
        self.objects[episode["object"] or "unknown"] += 1

    def report(self) -> dict[str, Any]:
        counts = {"episodes": self.episodes, "frames": self.frames}
        by_name = {"tasks": self.tasks, "objects": self.objects}
        return {"counts": counts} | {name: dict(sorted(found.items())) for name, found in by_name.items()}


class Publication:
    """One split of an export. It reads the shards' results one at a time; what grows with them waits on disk."""

    def __init__(self, job: Job, export: Export, split: str, shards: list[ShardPlan], scratch: Scratch) -> None:
        self.job, self.export, self.split, self.scratch = job, export, split, scratch
        self.format, self.attribution = load_format(export), _attribution(job)
        self.folder = job.paths.export_folder(export, split)
        self.ready = [each for each in shards if export.shards_asset in each.done]
        self.missing = [each.shard.key for each in shards if export.shards_asset not in each.done]
        self.states_lengths = (
            bool(job.recipe.transforms or export.like) or job.recipe.source.format not in BUILT_IN["sources"]
        )
        self.title = job.recipe.name if export.name == export.format else export.name
        self.written = FanInFiles(job, export, split)
        self.finished: dict[str, Finished] = {}
        self.listed: list[Blob] = []
        """The files, as pieces of export.json."""
        self.private: dict[str, Blob] = {}
        """By private folder, the checksums of its shard's private files."""
        self.stored_packs: dict[str, list[tuple[int, Blob]]] = defaultdict(list)
        """By group, each with its rank."""
        self.begun: dict[str, list[dict[str, Any]]] = {}
        """The samples so far of packs that shards share."""
        self.indexes = read_episode_list(listed).indexes if (listed := job.recipe.select.from_) else {}
        """The numbers that episodes have in the export that this one rebuilds, in their order."""
        self.ranks = {episode_id: rank for rank, episode_id in enumerate(self.indexes)}

    def results(self) -> Iterator[dict[str, Any]]:
        return results_of(self.export, self.split, self.ready)

    def packs(self, group: str) -> Iterator[Packed]:
        ranked = sorted(self.stored_packs[group], key=lambda each: each[0])
        return (Packed(**orjson.loads(blob.read())) for _, blob in ranked)

    def whole(self, pack: dict[str, Any]) -> dict[str, Any] | None:
        """A pack that shards share is whole with the last one's piece."""
        piece, pack = pack.get("piece"), {key: pack[key] for key in ("bucket", "facts", "samples")}
        if piece is None:
            return pack
        name = fingerprint(piece["files"])
        samples = self.begun.pop(name, []) + pack["samples"]
        if len(samples) == piece["of"]:
            return pack | {"samples": samples}
        self.begun[name] = samples
        return None

    def put_by(self, result: dict[str, Any]) -> Files:
        """Returns the shard's files that the export lists."""
        for name, group in result["groups"].items():
            for pack in filter(None, map(self.whole, group["packs"])):
                rank = self.ranks.get(pack["samples"][0]["episode_id"], len(self.ranks))
                self.stored_packs[name].append((rank, self.scratch.put(orjson.dumps(pack))))
        files: Files = result["files"]
        if private := {name: files.pop(name) for name in list(filter(is_private, files))}:
            self.private |= dict.fromkeys(map(posixpath.dirname, private), self.scratch.put(orjson.dumps(private)))
        self.listed.append(self.scratch.put(encoded_files(files)))
        return files

    def path_of(self, name: str) -> Path:
        path = place_of(self.job, self.export, self.split, name)
        return self.folder / name if not path.exists() and (self.folder / name).exists() else path  # As 0.2 had it.

    def write(self) -> dict[str, Any]:
        """Returns what export.json says, without `files`."""
        kinds: dict[str, dict[EpisodeSchema, None]] = defaultdict(dict)
        stats: dict[str, Summaries] = defaultdict(Summaries)
        counts: Counter[str] = Counter(episodes=0, succeeded=0, samples=0, steps=0)
        contents: dict[str, _Contents] = defaultdict(_Contents)
        skipped, dropped_fields, sizes = [], set(), Counter[str]()
        for result in self.results():
            for name, group in result["groups"].items():
                kinds[name].update(dict.fromkeys(map(EpisodeSchema.from_stored, group["kinds"])))
                stats[name].merge(Summaries.from_stored(group["stats"]))
                counts["samples"] += sum(len(pack["samples"]) for pack in group["packs"])
                for episode_id in {sample["episode_id"] for pack in group["packs"] for sample in pack["samples"]}:
                    contents[name].add(result["episodes"][episode_id], self.export.frame_stride)
            for episode in result["episodes"].values():
                counts.update(episodes=1, succeeded=bool(episode["success"]), steps=episode["steps"])
            _add_sizes(self.put_by(result), sizes, {name: contents[name] for name in result["groups"]})
            skipped += result["skipped"]
            dropped_fields.update(result["losses"])
        if self.begun:
            raise DamageFound(f"{self.folder}: a shard changed while it was being published. Run the recipe again.")
        chooses_none = all((choice := each.done.get("scouted")) and not choice.counts["chosen"] for each in self.ready)
        # With a holdout, the shards' episodes may all be in their other split.
        chooses_none |= not counts["episodes"] and any(
            each.done[self.export.shards_asset].counts["episodes"] for each in self.ready
        )
        if not counts["episodes"] and not chooses_none and (read_description(self.folder) or {}).get("groups"):
            raise MolmoAssetsError(
                f"{self.folder} keeps its earlier content, because no episode is left to export now. "
                "`molmo-assets status` says why they are invalid."
            )
        unreadable = [
            sentence
            for each in self.ready
            if (verdicts := each.done.get("validation_mask"))
            for sentences in verdicts.notes["unreadable_files"].values()
            for sentence in sentences
        ]
        for found in kinds.values():
            refuse_mixture(found, self.export.name, self.export.group_by, one_fps=self.format.one_fps)

        warnings: list[str] = sorted(dropped_fields)
        groups = [self.finish_group(name, list(kinds[name]), stats[name], warnings) for name in sorted(kinds)]
        moved = self.write_episodes()
        for name, group in zip(sorted(kinds), groups, strict=True):
            group |= contents[name].report()
        self.write_cards(groups)
        self.written.drop_other_receipts()
        for files in self.written.pieces():
            _add_sizes(files, sizes, contents)
            self.listed.append(self.scratch.put(encoded_files(files)))
        for name, group in zip(sorted(kinds), groups, strict=True):
            group["counts"]["bytes"] = contents[name].bytes
        counts["frames"] = sum(each.frames for each in contents.values())
        if not counts["episodes"]:
            warnings.append(f"It is empty: no episode {'fits `select`' if chooses_none else 'could be exported'}.")
        if by_transforms := sum(each["reason"] == Reason.TRANSFORM for each in skipped):
            warnings.append(f"Transforms leave out {by_transforms} episodes; {EXPORT_FILE} names them.")
        if unfit := len(skipped) - by_transforms:
            warnings.append(f"{unfit} valid episodes could not be converted; {EXPORT_FILE} names them.")
        if unreadable:
            warnings.append(f"{len(unreadable)} files of the source cannot be read; {EXPORT_FILE} names them.")
        counts["unreadable_files"] = len(unreadable)
        if moved:
            warnings.append(
                f"{moved:,} episodes have another index than in {self.job.recipe.select.from_}, since this split lacks "
                "some of those, or has another `group_by`."
            )
        if self.missing:
            warnings.append(f"It is incomplete: {len(self.missing)} shards are not ready; {EXPORT_FILE} names them.")
        counts.update(skipped=len(skipped), files=sizes["files"], bytes=sizes["bytes"])
        source = self.job.recipe.source
        transforms = [
            {"use": each.reference, "code": each.fingerprint, "with": each.options}
            for each in self.job.fingerprints.transform_code
        ]
        unused = {key for key in ("options", "like", "map") if not getattr(self.export, key)}
        document = {
            "format": self.export.format,
            "layout_version": format_version(self.export.format),
            "name": self.export.name,
            "split": self.split,
            "complete": not self.missing,
            "missing_shards": self.missing,
            "source": source.identity()
            | ({"revision": source.revision, "commit": self.job.commit} if source.repo else {}),
            "settings": self.export.model_dump(mode="json", exclude=unused),
            **({"transforms": transforms} if transforms else {}),
            "select": self.job.recipe.select.changed(),
            "validation": self.job.recipe.validation.model_dump(mode="json"),
            **self.attribution,
            "conventions": CONVENTIONS
            | meanings_of(groups)
            | dict(self.format.conventions)
            | (STATED_LENGTHS if self.states_lengths else {}),
            "counts": dict(counts),
            "generation": sum(group.get("generation", 0) for group in groups),
            "groups": groups,
            "warnings": warnings,
            "skipped": skipped,
            "unreadable_files": unreadable,
        }
        write_export_file(self.folder, document, map(Blob.read, self.listed))
        return document

    def finish_group(
        self, name: str, kinds: list[EpisodeSchema], stats: Summaries, warnings: list[str]
    ) -> dict[str, Any]:
        first = kinds[0]
        kind = {
            "robot": first.robot,
            "cameras": first.cameras,
            "fps": sorted({each.fps for each in kinds}),
            "action_names": first.action_names,
            "state_names": first.state_names,
        }

        def within(path: str) -> str:
            return _joined(name, path)

        private_files = lru_cache(1)(lambda blob: orjson.loads(blob.read()))

        def private_checksum(path: str) -> Checksum:
            return dict(private_files(self.private[posixpath.dirname(path)])[path])

        def announce(paths: Iterable[str]) -> None:
            note_published(self.job, self.export, self.split, name, map(within, paths))

        def keep_batch(batch: str, inputs: object, write: Callable[[], Finished]) -> dict[str, Any]:
            def write_within() -> Finished:
                return replace(made := write(), files={within(path): each for path, each in made.files.items()})

            return self.written.keep_batch(within(batch), inputs, write_within)

        finished = self.format.finish(
            Group(
                folder=self.folder / name,
                title=self.title,
                split=self.split,
                kind=kind,
                attribution=self.attribution,
                stats=stats,
                packs=lambda: self.packs(name),
                checksum_of=lambda path: private_checksum(within(path)),
                path_of=lambda path: self.path_of(within(path)),
                announce=announce,
                keep_batch=keep_batch,
                is_ordered=bool(self.indexes),
            )
        )
        announce(finished.files)
        for path, checksum in finished.files.items():
            self.written.note(within(path), checksum)
        self.finished[name] = finished
        warnings += [f"{name}: {warning}" if name else warning for warning in finished.warnings]
        group = {"folder": name or ".", **kind, **finished.facts}
        return group | {"train_with": self.format.training_command(group), "stats": stats.report()}

    def write_cards(self, groups: list[dict[str, Any]]) -> None:
        """One for the split, and one for each group, which is a data set that may be passed on alone."""
        for name, own in ({each["folder"]: [each | {"folder": "."}] for each in groups} | {".": groups}).items():
            if write_card(self.folder / name, own, self.format, self.attribution):
                self.written.note(path := _joined(name, CARD_FILE))
                note_published(self.job, self.export, self.split, "", [path])

    def write_episodes(self) -> int:
        """Returns how many have another index than in `indexes`."""
        schema, moved = TRANSFORMED_EPISODES if self.states_lengths else EXPORTED_EPISODES, 0
        with table_writer(self.folder / EPISODES_FILE, schema) as writer:
            for result in self.results():
                places: dict[str, dict[str, Any]] = defaultdict(lambda: {"keys": [], "files": []})
                for name, group in result["groups"].items():
                    place_of_sample = self.finished[name].place_of
                    for pack in group["packs"]:
                        for position, sample in enumerate(pack["samples"], pack.get("piece", {}).get("first", 0)):
                            file, index = (
                                place_of_sample(pack["facts"], position) if place_of_sample else (sample["file"], None)
                            )
                            place = places[sample["episode_id"]]
                            place["group"], place["episode_index"] = name or ".", index
                            place["keys"].append(sample["key"])
                            place["files"].append(_joined(name, file))
                            moved += index is not None and self.indexes.get(sample["key"], index) != index
                rows = [episode | places[episode_id] for episode_id, episode in result["episodes"].items()]
                writer.add(pa.Table.from_pylist(rows, schema))
        self.written.note(EPISODES_FILE)
        return moved


def _joined(group: str, path: str) -> str:
    return posixpath.normpath(f"{group}/{path}" if group else path)


def _add_sizes(files: Files, totals: Counter[str], groups: dict[str, _Contents]) -> None:
    totals.update(files=len(files), bytes=sum(file["bytes"] for file in files.values()))
    for name, group in groups.items():
        folder = name and f"{name}/"
        group.bytes += sum(file["bytes"] for path, file in files.items() if path.startswith(folder))


def _attribution(job: Job) -> Terms:
    """The source's own licence and credit, or none."""
    stated = job.recipe.source
    if binding := job.source.binding_terms(stated.repo):
        return binding | {"credit": " ".join(filter(None, [binding["credit"], stated.credit]))}
    if stated.licence or stated.credit:
        return {"licence": stated.licence, "credit": stated.credit}
    return job.source.terms(stated.repo, (package.path for _, packages in every_package(job) for package in packages))
