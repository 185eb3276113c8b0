"""`manifest`: a shard's packages. Also, which of them and of their episodes the recipe has chosen."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import pyarrow.compute as pc

from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step, by_content
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.running import run_stage
from molmo_assets.sources.manifests import by_shard, in_parts, packages_of, read_manifest
from molmo_assets.sources.packages import Package


def list_packages(job: Job, shard: Shard) -> Receipt:
    def work(step: Step) -> Outcome:
        rows = read_manifest(job.paths.manifest_file(shard))
        rows = in_parts(rows.filter(pc.field("shard_id") == shard.id), job.recipe.source.parts_of(shard.config))
        packages = packages_of(rows, shard.config, shard.split)
        write_document(step.file("packages.json"), {"packages": packages})
        counts = {
            "packages": len(packages),
            "bytes": sum(package.size for package in packages),
            "inflated_bytes": sum(package.inflated_size for package in packages),
        }
        return Outcome(counts, by_content(step.file("packages.json")), {"parts": sorted({p.part for p in packages})})

    return run_stage(job, shard, "manifest", work)


def listed_packages(job: Job, shard: Shard) -> list[Package]:
    return [Package(**fields) for fields in _stored(job, shard, "manifest", "packages.json")["packages"]]


def every_package(job: Job, only: tuple[str, str] | None = None) -> Iterator[tuple[Shard, list[Package]]]:
    """Of all the source's shards, or `only` one config and split's, straight from the snapshot's manifests."""
    for (config, split), shards in groupby(job.listed, lambda shard: (shard.config, shard.split)):
        if only not in (None, (config, split)):
            continue
        own = list(shards)
        rows = in_parts(read_manifest(job.paths.manifest_file(own[0])), job.recipe.source.parts_of(config))
        packages = by_shard(packages_of(rows, config, split))
        yield from ((shard, packages[shard.id]) for shard in own)


def chosen_packages(job: Job, shard: Shard) -> list[Package]:
    packages = listed_packages(job, shard)
    if not job.recipe.select.is_used:
        return packages
    names = set(_stored(job, shard, "scouted", "choice.json")["packages"])
    return [package for package in packages if package.name in names]


def chosen_episodes(job: Job, shard: Shard) -> set[str] | None:
    """None if the recipe takes all."""
    return set(_stored(job, shard, "scouted", "choice.json")["episodes"]) if job.recipe.select.is_used else None


def held_out_episodes(job: Job, shard: Shard) -> list[str]:
    """Of the chosen ones."""
    return list(_stored(job, shard, "scouted", "choice.json").get("heldout", ())) if job.holds_out_of(shard) else []


def chosen_runs(job: Job, shard: Shard) -> list[list[str]]:
    """The ids in the order of the export that `select.from` names, cut wherever other shards' come between."""
    return list(_stored(job, shard, "scouted", "choice.json").get("runs", ())) if job.recipe.select.from_ else []


def in_batches(package_refs: Iterable[tuple[Shard, Package]], most: int, most_bytes: int) -> Iterator[Wanted]:
    """A package that is larger than `most_bytes` unpacked makes a batch of its own."""
    batch: dict[Shard, list[Package]] = {}
    count = size = 0
    for shard, package in package_refs:
        if batch and (count == most or size + package.inflated_size > most_bytes):
            yield batch
            batch, count, size = {}, 0, 0
        batch.setdefault(shard, []).append(package)
        count, size = count + 1, size + package.inflated_size
    if batch:
        yield batch


def _stored(job: Job, shard: Shard, stage: str, name: str) -> dict[str, Any]:
    path = shard_steps(job, shard)[stage].file(name)
    if (document := read_document(path)) is None:
        raise damage_in(path)
    return document
