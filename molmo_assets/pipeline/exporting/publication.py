"""Writes what lists one split of an export: export.json, episodes.parquet and the format's own metadata."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from molmo_assets.core.digests import Checksum, fingerprint
from molmo_assets.core.errors import DamageFound, MolmoAssetsError, Reason
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.plugins import BUILT_IN
from molmo_assets.engine.job import Job
from molmo_assets.formats.base import Finished, Group, Packed
from molmo_assets.formats.card import CARD_FILE, write_card
from molmo_assets.formats.description import (
    CONVENTIONS,
    EPISODES_FILE,
    EXPORTED_EPISODES,
    STATED_LENGTHS,
    TRANSFORMED_EPISODES,
    meanings_of,
)
from molmo_assets.formats.grouping import refuse_mixture
from molmo_assets.formats.registry import format_version, load_format
from molmo_assets.io.export_file import encoded_files, read_description, write_export_file
from molmo_assets.pipeline.exporting.episode_table import EpisodeTable
from molmo_assets.pipeline.exporting.fan_in_files import FanInFiles
from molmo_assets.pipeline.exporting.listed_files import joined
from molmo_assets.pipeline.exporting.owned_files import note_published, place_of
from molmo_assets.pipeline.exporting.sections import drop_other_sections, json_of, sections_of
from molmo_assets.pipeline.exporting.totals import GroupTotals, Totals
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.episode_list import read_episode_list
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.base import Terms

_PACKED = itemgetter("bucket", "facts", "samples", "sample_facts")


class Publication:
    """One split of an export. What grows with it stays on disk, in its sections."""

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
        self.written = FanInFiles(job, export, split)
        self.finished: dict[str, Finished] = {}
        self.sections = list(sections_of(job, export, split, self.ready))
        self.shards = [each for section in self.sections for each in section.shards]
        self.totals = Totals(export.frame_stride, self.format.scanned)
        for section in self.sections:
            self.totals.add_stored(json_of(section.totals))
        self.private = {folder: each.private_files for each in self.shards for folder in each.private_folders}
        """By private folder, the checksums of its shard's private files."""
        self.indexes = read_episode_list(listed).indexes if (listed := job.recipe.select.from_) else {}
        """The numbers that episodes have in the export that this one rebuilds, in their order."""
        self.ranks = {episode_id: rank for rank, episode_id in enumerate(self.indexes)}

    def packs(self, group: str) -> Iterator[Packed]:
        last = len(self.ranks)
        ranked: Iterable[tuple[int, Packed]] = (
            (self.ranks.get(pack["first_episode"], last), Packed(*_PACKED(pack))) for pack in self.whole_packs(group)
        )
        return (pack for _, pack in (sorted(ranked, key=itemgetter(0)) if self.ranks else ranked))

    def whole_packs(self, group: str) -> Iterator[dict[str, Any]]:
        """A pack that shards share is whole with the last one's piece."""
        begun: dict[str, dict[str, Any]] = {}
        for pack in (pack for each in self.shards if group in each.groups for pack in json_of(each.packs)[group]):
            if piece := pack.get("piece"):
                if start := begun.pop(name := fingerprint(piece["files"]), None):
                    pack = start | {key: start[key] + pack[key] for key in ("samples", "sample_facts")}
                if pack["samples"] != piece["of"]:
                    begun[name] = pack
                    continue
            yield pack
        if begun:
            raise DamageFound(f"{self.folder}: a shard changed while it was being published. Run the recipe again.")

    def path_of(self, name: str) -> Path:
        path = place_of(self.job, self.export, self.split, name)
        return self.folder / name if not path.exists() and (self.folder / name).exists() else path  # As 0.2 had it.

    def write(self) -> dict[str, Any]:
        """Returns what export.json says, without `files`."""
        totals = self.totals
        counts, skipped, names = totals.counts, totals.skipped, sorted(totals.groups)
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
        for each in totals.groups.values():
            refuse_mixture(each.kinds, self.export.name, self.export.group_by, one_fps=self.format.one_fps)

        warnings: list[str] = sorted(totals.dropped_fields)
        groups = [self.finish_group(name, totals.groups[name], warnings) for name in names]
        schema = TRANSFORMED_EPISODES if self.states_lengths else EXPORTED_EPISODES
        table = EpisodeTable(self.export, self.split, schema, self.finished)
        moved = table.write(self.folder / EPISODES_FILE, self.sections, self.indexes)
        self.written.note(EPISODES_FILE)
        self.write_cards(groups)
        self.written.drop_other_receipts()
        drop_other_sections(self.job, self.export, self.split, self.sections)
        for files in self.written.pieces():
            totals.add_files(files)
        for name, group in zip(names, groups, strict=True):
            group["counts"]["bytes"] = totals.groups[name].counts["bytes"]
        counts["frames"] = sum(each.counts["frames"] for each in totals.groups.values())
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
        counts.update(skipped=len(skipped), files=totals.sizes["files"], bytes=totals.sizes["bytes"])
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
        of_shards = (each.listing.read() for each in self.shards)
        write_export_file(self.folder, document, chain(of_shards, map(encoded_files, self.written.pieces())))
        return document

    def finish_group(self, name: str, totals: GroupTotals, warnings: list[str]) -> dict[str, Any]:
        kinds, stats = totals.kinds, totals.stats
        first = next(iter(kinds))
        kind = {
            "robot": first.robot,
            "cameras": first.cameras,
            "fps": sorted({each.fps for each in kinds}),
            "action_names": first.action_names,
            "state_names": first.state_names,
        }

        def within(path: str) -> str:
            return joined(name, path)

        private_files = lru_cache(1)(json_of)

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
        return group | {"train_with": self.format.training_command(group), "stats": stats.report()} | totals.report()

    def write_cards(self, groups: list[dict[str, Any]]) -> None:
        """One for the split, and one for each group, which is a data set that may be passed on alone."""
        for name, own in ({each["folder"]: [each | {"folder": "."}] for each in groups} | {".": groups}).items():
            if write_card(self.folder / name, own, self.format, self.attribution):
                self.written.note(path := joined(name, CARD_FILE))
                note_published(self.job, self.export, self.split, "", [path])


def _attribution(job: Job) -> Terms:
    """The source's own licence and credit, or none."""
    stated = job.recipe.source
    if binding := job.source.binding_terms(stated.repo):
        return binding | {"credit": " ".join(filter(None, [binding["credit"], stated.credit]))}
    if stated.licence or stated.credit:
        return {"licence": stated.licence, "credit": stated.credit}
    return job.source.terms(stated.repo, (package.path for _, packages in every_package(job) for package in packages))
