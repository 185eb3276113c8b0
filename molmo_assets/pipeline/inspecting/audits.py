"""What the asset checks find. Each compares two things that were made apart, and returns its complaints."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc

from molmo_assets.catalog.sql import answering
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import read_document
from molmo_assets.io.file_names import is_escaped
from molmo_assets.pipeline.catalog_reader import catalog_tables
from molmo_assets.pipeline.fetching.listing import chosen_packages
from molmo_assets.pipeline.indexing.index import preparations
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.validating import judged_episodes
from molmo_assets.sources.manifests import in_parts, packages_of, read_manifest
from molmo_assets.sources.packages import Package

_LEAKS = """
SELECT v.h5, v.traj, t.h5, t.traj, v.episode_id, t.episode_id
FROM episodes v JOIN episodes t ON v.content_hash = t.content_hash AND v.source = t.source
WHERE t.{split} = 'train' AND v.{split} <> 'train' AND v.valid AND t.valid ORDER BY ALL
"""


def packages_against_manifest(job: Job, shard: Shard) -> list[str]:
    rows = read_manifest(job.paths.manifest_file(shard))
    rows = in_parts(rows.filter(pc.field("shard_id") == shard.id), job.recipe.source.parts_of(shard.config))
    listed = packages_of(rows, shard.config, shard.split)
    due = chosen_packages(job, shard) if job.recipe.select.is_used else listed
    if job.is_folder:
        absent = [package for package in due if not _is_in_folder(job, package)]
    else:
        absent = [package for package in due if job.download_log(shard).contents(package) is None]
    problems = [f"{package.name} is in the manifest, but was not unpacked." for package in absent]
    return problems + [f"{package.name} is not in the manifest." for package in set(due) - set(listed)]


def _is_in_folder(job: Job, package: Package) -> bool:
    return is_escaped(job.store.raw / package.path) or job.source.is_present(package)


def index_against_masks(job: Job, shard: Shard) -> list[str]:
    """The trainer reads both, so each recording's mask must pass exactly the episodes that the index lists."""
    if not (job.prepares_trainer and job.trainer):
        return []
    shares = read_document(shard_steps(job, shard)["trajectory_index"].file("shares.json")) or {"folders": {}}
    indexed: dict[Path, set[str]] = defaultdict(set)
    for folder, share in shares["folders"].items():
        for path, lengths in (entry for house in share["index"].values() for entry in house.items()):
            indexed[job.trainer_folder / folder / path] = set(lengths)
    files = (replace(task.file, path=task.target) for task in preparations(job, shard))
    return sorted(problem for file in files if (problem := job.trainer.mask_problem(file, indexed[file.path])))


def leaks_between_splits(job: Job) -> list[str]:
    """Episodes that the recipe uses both for training and in another split."""
    if len(job.export_splits(*job.shards)) < 2:
        return []
    # The home's table also marks what other recipes hold out.
    recipe, column = (job.recipe, "export_split") if job.recipe.select.holdout else (None, "split")
    with catalog_tables(job.home, recipe) as tables, answering(_LEAKS.format(split=column), tables) as (_, rows):
        leaks = list(rows)
    suspects = {episode_id for leak in leaks for episode_id in leak[4:]}
    judged = (shard for shard in job.shards if suspects and shard_steps(job, shard)["validation_mask"].is_done())
    used = {
        row["episode_id"]
        for shard in judged
        for row in judged_episodes(job, shard)
        if row["used"] and row["episode_id"] in suspects
    }
    return ["{} traj_{} repeats {} traj_{}.".format(*leak[:4]) for leak in leaks if used.issuperset(leak[4:])]
