"""`<export>`: lists the converted shards as one data set for each split, with its stats and checksums."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from filelock import Timeout

from molmo_assets.catalog.tables import table_writer
from molmo_assets.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.files import read_document, sha256_of, write_document
from molmo_assets.formats.base import Group, Packed
from molmo_assets.formats.description import (
    CONVENTIONS,
    EPISODES_FILE,
    EXPORT_FILE,
    EXPORTED_EPISODES,
    attribution,
)
from molmo_assets.formats.grouping import Kind, refuse_mixture
from molmo_assets.formats.registry import load_format
from molmo_assets.quality.summary import Summaries
from molmo_assets.recipe.settings import Export
from molmo_assets.stages.export import placed_files_record
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import FORMAT_VERSIONS, ShardPlan, plan, publish_step, shard_steps
from molmo_assets.stages.receipts import Outcome, Receipt, by_size_and_time


def publish_export(job: Job, export: Export) -> Receipt:
    """Lists whichever shards are ready, and says which are not."""
    with explaining_os_errors(job.home.root), job.home.lock(f"recipes/{job.recipe.name}/{export.name}"):
        stage, shards = export.shards_asset, plan(job, check_files=False)
        for each in shards:
            if stage in each.done and not each.steps[stage].is_intact():
                del each.done[stage]
        if not any(stage in each.done for each in shards):
            raise MolmoAssetsError(f"No shard of export '{export.name}' is ready. Materialize {stage} first.")
        receipt = publish_step(job, export, shards).bring_up_to_date(lambda: _publish(job, export, shards))
        for split in (folder.name for folder in placed_files_record(job, export, "").glob("*/")):
            if split not in receipt.notes["splits"]:
                # It would go on passing for a match to the other splits, with older settings.
                for name in (EXPORT_FILE, EPISODES_FILE):
                    (job.export_folder(export, split) / name).unlink(missing_ok=True)
            _remove_unlisted(job, export, split)
        return receipt


def _publish(job: Job, export: Export, shards: list[ShardPlan]) -> Outcome:
    counts: Counter[str] = Counter()
    outputs, warnings, splits = [], [], []
    for split in sorted({each.shard.split for each in shards if export.shards_asset in each.done}):
        publication = _Publication(job, export, split, [each for each in shards if each.shard.split == split])
        document = publication.write()
        counts.update(document["counts"])
        outputs += [publication.folder / name for name in (EXPORT_FILE, *publication.written)]
        warnings += [f"{export.name}/{split}: {warning}" for warning in document["warnings"]]
        splits.append(split)
    ready = sum(export.shards_asset in each.done for each in shards)
    totals = {**counts, "shards": ready, "shards_missing": len(shards) - ready}
    return Outcome(totals, by_size_and_time(*outputs), {"splits": splits}, warnings)


class _Publication:
    """One split of an export. It reads the shards' results one at a time."""

    def __init__(self, job: Job, export: Export, split: str, shards: list[ShardPlan]) -> None:
        self.job, self.export, self.split = job, export, split
        self.format = load_format(export)
        self.folder = job.export_folder(export, split)
        self.ready = [each for each in shards if export.shards_asset in each.done]
        self.missing = [each.shard.key for each in shards if export.shards_asset not in each.done]
        self.written: list[str] = []

    def results(self) -> Iterator[dict[str, Any]]:
        for each in self.ready:
            path = each.steps[self.export.shards_asset].file("result.json")
            if (result := read_document(path)) is None:
                raise MolmoAssetsError(f"{path} is damaged. Delete it and run again.")
            yield result

    def packs(self, group: str) -> Iterator[Packed]:
        for result in self.results():
            for pack in result["groups"].get(group, {}).get("packs", ()):
                samples = [result["episodes"][sample["episode_id"]] | sample for sample in pack["samples"]]
                yield Packed(pack["bucket"], pack["facts"], samples)

    def write(self) -> dict[str, Any]:
        kinds: dict[str, dict[Kind, None]] = defaultdict(dict)
        stats: dict[str, Summaries] = defaultdict(Summaries)
        counts: Counter[str] = Counter(episodes=0, succeeded=0, samples=0, steps=0)
        files: dict[str, dict[str, Any]] = {}
        skipped = []
        for result in self.results():
            for name, group in result["groups"].items():
                kinds[name].update(dict.fromkeys(map(Kind.from_stored, group["kinds"])))
                stats[name].merge(Summaries.from_stored(group["stats"]))
                counts["samples"] += sum(len(pack["samples"]) for pack in group["packs"])
            for episode in result["episodes"].values():
                counts.update(episodes=1, succeeded=bool(episode["success"]), steps=episode["steps"])
            files |= result["files"]
            skipped += result["skipped"]
        for found in kinds.values():
            refuse_mixture(found, self.export.name, self.export.group_by, one_fps=self.format.one_fps)

        warnings: list[str] = []
        groups = [self.finish_group(name, list(kinds[name]), stats[name], warnings) for name in sorted(kinds)]
        self.write_episodes()
        for name in self.written:
            files[name] = {
                "bytes": (self.folder / name).stat().st_size,
                "sha256": sha256_of(self.folder / name),
            }
        if not counts["episodes"]:
            warnings.append("It is empty: no episode is valid.")
        if skipped:
            warnings.append(f"{len(skipped)} valid episodes could not be converted; {EXPORT_FILE} names them.")
        if self.missing:
            warnings.append(f"It is incomplete: {len(self.missing)} shards are not ready; {EXPORT_FILE} names them.")
        counts.update(skipped=len(skipped), files=len(files), bytes=sum(file["bytes"] for file in files.values()))
        source = self.job.recipe.source
        document = {
            "format": self.export.format,
            "layout_version": FORMAT_VERSIONS[self.export.format],
            "name": self.export.name,
            "split": self.split,
            "complete": not self.missing,
            "missing_shards": self.missing,
            "source": source.changed()
            | ({"revision": source.revision, "commit": self.job.commit} if source.repo else {}),
            "settings": self.export.model_dump(mode="json"),
            "validation": self.job.recipe.validation.model_dump(mode="json"),
            **attribution(self.job.store.origin),
            "conventions": CONVENTIONS | dict(self.format.conventions),
            "counts": dict(counts),
            "groups": groups,
            "warnings": warnings,
            "skipped": skipped,
            "files": files,
        }
        write_document(self.folder / EXPORT_FILE, document, indent=True)
        return document

    def finish_group(self, name: str, kinds: list[Kind], stats: Summaries, warnings: list[str]) -> dict[str, Any]:
        first = kinds[0]
        kind = {
            "robot": first.robot,
            "cameras": first.cameras,
            "fps": sorted({each.fps for each in kinds}),
            "action_names": first.action_names,
            "state_names": first.state_names,
        }
        finished = self.format.finish(Group(self.folder / name, kind, stats, lambda: self.packs(name)))
        written = [str(PurePosixPath(name, path)) for path in finished.files]
        record = placed_files_record(self.job, self.export, self.split) / "published.json"
        write_document(
            record,
            {"shard": None, "files": sorted({*(read_document(record) or {}).get("files", ()), *written})},
        )
        self.written += written
        warnings += [f"{name}: {warning}" if name else warning for warning in finished.warnings]
        return {"folder": name or ".", **kind, **finished.facts, "stats": stats.report()}

    def write_episodes(self) -> None:
        with table_writer(self.folder / EPISODES_FILE, EXPORTED_EPISODES) as writer:
            for result in self.results():
                places: dict[str, dict[str, Any]] = defaultdict(lambda: {"keys": [], "files": []})
                for name, group in result["groups"].items():
                    for sample in (sample for pack in group["packs"] for sample in pack["samples"]):
                        place = places[sample["episode_id"]]
                        place["group"] = name or "."
                        place["keys"].append(sample["key"])
                        place["files"].append(str(PurePosixPath(name, sample["file"])))
                rows = [episode | places[episode_id] for episode_id, episode in result["episodes"].items()]
                writer.add(pa.Table.from_pylist(rows, EXPORTED_EPISODES))
        self.written.append(EPISODES_FILE)


def _remove_unlisted(job: Job, export: Export, split: str) -> None:
    """Removes the files that we placed earlier, and that neither export.json nor a receipt lists now."""
    folder, shards = job.export_folder(export, split), {shard.key: shard for shard in job.shards}
    document = read_document(folder / EXPORT_FILE) or {"files": {}}
    for record in sorted(placed_files_record(job, export, split).glob("*.json")):
        placed = read_document(record)
        if placed is None or document["files"].keys() >= set(placed["files"]):
            continue
        # A shard that is being converted right now is left for the next time.
        with suppress(Timeout), job.home.lock(f"{job.store.id}/{placed['shard']}").acquire(blocking=False):
            kept = set(document["files"])
            if (shard := shards.get(placed["shard"])) and (
                step := shard_steps(job, shard)[export.shards_asset]
            ).receipt():
                kept.update((read_document(step.file("result.json")) or {}).get("files", ()))
            names = set((read_document(record) or placed)["files"])
            for name in names - kept:
                _remove_with_empty_folders(folder, name)
            write_document(record, placed | {"files": sorted(names & kept)})


def _remove_with_empty_folders(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()
