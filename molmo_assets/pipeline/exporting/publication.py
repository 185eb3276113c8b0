"""Writes what lists one split of an export: export.json, episodes.parquet and the format's own metadata."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from molmo_assets.core.digests import Checksum, checksum_of
from molmo_assets.core.errors import MolmoAssetsError, Reason
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.core.stats import Summaries
from molmo_assets.engine.job import Job
from molmo_assets.formats.base import PRIVATE_FOLDER, Group, Packed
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
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.parquet import table_writer
from molmo_assets.pipeline.exporting.owned_files import note_owned, place_of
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
    """One split of an export. It reads the shards' results one at a time."""

    def __init__(self, job: Job, export: Export, split: str, shards: list[ShardPlan]) -> None:
        self.job, self.export, self.split = job, export, split
        self.format, self.attribution = load_format(export), _attribution(job)
        self.folder = job.paths.export_folder(export, split)
        self.ready = [each for each in shards if export.shards_asset in each.done]
        self.missing = [each.shard.key for each in shards if export.shards_asset not in each.done]
        self.states_lengths = (
            bool(job.recipe.transforms or export.like) or job.recipe.source.format not in BUILT_IN["sources"]
        )
        self.title = job.recipe.name if export.name == export.format else export.name
        self.packed: dict[str, Checksum] = {}
        self.written: dict[str, Checksum | None] = {}
        self.places: dict[str, tuple[str, int]] = {}
        self.indexes = read_episode_list(listed).indexes if (listed := job.recipe.select.from_) else {}
        """The numbers that episodes have in the export that this one rebuilds, in their order."""

    def results(self) -> Iterator[dict[str, Any]]:
        return results_of(self.export, self.split, self.ready)

    def packs(self, group: str) -> Iterator[Packed]:
        stored = (pack for result in self.results() for pack in result["groups"].get(group, {}).get("packs", ()))
        packs = (Packed(pack["bucket"], pack["facts"], pack["samples"]) for pack in stored)
        if not self.indexes:
            return packs
        ranks = {episode_id: rank for rank, episode_id in enumerate(self.indexes)}
        return iter(sorted(packs, key=lambda pack: ranks.get(pack.samples[0]["episode_id"], len(ranks))))

    def path_of(self, name: str) -> Path:
        path = place_of(self.job, self.export, self.split, name)
        return self.folder / name if not path.exists() and (self.folder / name).exists() else path  # As 0.2 had it.

    def write(self) -> dict[str, Any]:
        kinds: dict[str, dict[EpisodeSchema, None]] = defaultdict(dict)
        stats: dict[str, Summaries] = defaultdict(Summaries)
        counts: Counter[str] = Counter(episodes=0, succeeded=0, samples=0, steps=0)
        contents: dict[str, _Contents] = defaultdict(_Contents)
        skipped, dropped_fields = [], set()
        for result in self.results():
            for name, group in result["groups"].items():
                kinds[name].update(dict.fromkeys(map(EpisodeSchema.from_stored, group["kinds"])))
                stats[name].merge(Summaries.from_stored(group["stats"]))
                counts["samples"] += sum(len(pack["samples"]) for pack in group["packs"])
                for episode_id in {sample["episode_id"] for pack in group["packs"] for sample in pack["samples"]}:
                    contents[name].add(result["episodes"][episode_id], self.export.frame_stride)
            for episode in result["episodes"].values():
                counts.update(episodes=1, succeeded=bool(episode["success"]), steps=episode["steps"])
            self.packed |= result["files"]
            skipped += result["skipped"]
            dropped_fields.update(result["losses"])
        chooses_none = all((choice := each.done.get("scouted")) and not choice.counts["chosen"] for each in self.ready)
        # With a holdout, the shards' episodes may all be in their other split.
        chooses_none |= not counts["episodes"] and any(
            each.done[self.export.shards_asset].counts["episodes"] for each in self.ready
        )
        if (
            not counts["episodes"]
            and not chooses_none
            and (read_document(self.folder / EXPORT_FILE) or {}).get("groups")
        ):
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
        self.write_episodes()
        for name, group in zip(sorted(kinds), groups, strict=True):
            group |= contents[name].report()
        self.write_cards(groups)
        files = {name: checksum for name, checksum in self.packed.items() if PRIVATE_FOLDER not in name.split("/")}
        files |= {name: checksum or checksum_of(self.folder / name) for name, checksum in self.written.items()}
        for name, group in zip(sorted(kinds), groups, strict=True):
            own = (file for path, file in files.items() if path.startswith(f"{name}/" if name else ""))
            group["counts"]["bytes"] = sum(file["bytes"] for file in own)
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
        if moved := sum(self.indexes.get(key, index) != index for key, (_, index) in self.places.items()):
            warnings.append(
                f"{moved:,} episodes have another index than in {self.job.recipe.select.from_}, since this split lacks "
                "some of those, or has another `group_by`."
            )
        if self.missing:
            warnings.append(f"It is incomplete: {len(self.missing)} shards are not ready; {EXPORT_FILE} names them.")
        counts.update(skipped=len(skipped), files=len(files), bytes=sum(file["bytes"] for file in files.values()))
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
            "files": files,
        }
        write_document(self.folder / EXPORT_FILE, document, indent=True)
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
            return str(PurePosixPath(name, path))

        def announce(paths: Iterable[str]) -> None:
            note_owned(self.job, self.export, self.split, map(within, paths))

        finished = self.format.finish(
            Group(
                folder=self.folder / name,
                title=self.title,
                split=self.split,
                kind=kind,
                attribution=self.attribution,
                stats=stats,
                packs=lambda: self.packs(name),
                checksum_of=lambda path: self.packed[within(path)],
                path_of=lambda path: self.path_of(within(path)),
                announce=announce,
                is_ordered=bool(self.indexes),
            )
        )
        announce(finished.files)
        self.written |= {within(path): checksum for path, checksum in finished.files.items()}
        self.places |= finished.places
        warnings += [f"{name}: {warning}" if name else warning for warning in finished.warnings]
        group = {"folder": name or ".", **kind, **finished.facts}
        return group | {"train_with": self.format.training_command(group), "stats": stats.report()}

    def write_cards(self, groups: list[dict[str, Any]]) -> None:
        """One for the split, and one for each group, which is a data set that may be passed on alone."""
        for name, own in ({each["folder"]: [each | {"folder": "."}] for each in groups} | {".": groups}).items():
            if write_card(self.folder / name, own, self.format, self.attribution):
                self.written[path := str(PurePosixPath(name, CARD_FILE))] = None
                note_owned(self.job, self.export, self.split, [path])

    def write_episodes(self) -> None:
        schema = TRANSFORMED_EPISODES if self.states_lengths else EXPORTED_EPISODES
        with table_writer(self.folder / EPISODES_FILE, schema) as writer:
            for result in self.results():
                places: dict[str, dict[str, Any]] = defaultdict(lambda: {"keys": [], "files": []})
                for name, group in result["groups"].items():
                    for sample in (sample for pack in group["packs"] for sample in pack["samples"]):
                        place = places[sample["episode_id"]]
                        place["group"] = name or "."
                        place["keys"].append(sample["key"])
                        file, place["episode_index"] = self.places.get(sample["key"], (sample["file"], None))
                        place["files"].append(str(PurePosixPath(name, file)))
                rows = [episode | places[episode_id] for episode_id, episode in result["episodes"].items()]
                writer.add(pa.Table.from_pylist(rows, schema))
        self.written[EPISODES_FILE] = None


def _attribution(job: Job) -> Terms:
    """The source's own licence and credit, or none."""
    stated = job.recipe.source
    if binding := job.source.binding_terms(stated.repo):
        return binding | {"credit": " ".join(filter(None, [binding["credit"], stated.credit]))}
    if stated.licence or stated.credit:
        return {"licence": stated.licence, "credit": stated.credit}
    return job.source.terms(stated.repo, (package.path for _, packages in every_package(job) for package in packages))
