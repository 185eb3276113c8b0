"""`catalog`: merges the shards' small results into the home's tables, indexes and aggregated stats."""

from collections import Counter
from pathlib import Path
from typing import Any

from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, by_size_and_time
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document
from molmo_assets.pipeline.indexing.catalog_plan import PlannedHome, catalog_shares, plan_catalog
from molmo_assets.pipeline.indexing.catalog_tables import column_owners, write_catalog_tables
from molmo_assets.sources.trainers import NativeTrainer, native_trainers


def build_catalog(job: Job) -> Receipt:
    with explaining_os_errors(job.home.root), job.home.lock("catalog"):
        step, planned, left_out = plan_catalog(job)
        return step.bring_up_to_date(lambda: _merge(job, planned, left_out))


def _merge(job: Job, planned: PlannedHome, left_out: list[str]) -> Outcome:
    counts: Counter[str] = Counter(episodes=0, valid=0, packages=0)
    tables = write_catalog_tables(job.home.catalog, planned, counts)
    written, owners = list(tables.values()), column_owners(planned)
    warnings = [
        f"The catalog's column {name} is that of {owners[name].recipe.name}. For this one's, use `query --recipe "
        f"{each.recipe.name}`, or rename it."
        for each, _ in planned
        for name, settings in each.fingerprints.columns.items()
        if settings != owners[name].fingerprints.columns[name]
    ]
    warnings += [
        f"The catalog and the trainer's index lack work of recipe {name}, since files of it in {job.home.state} are "
        "damaged. Run that recipe, which mends them."
        for name in left_out
    ]
    for folder, (trainer, shares) in _shares_by_folder(job, planned).items():
        written += [folder / trainer.index_name, folder / trainer.stats_name]
        warnings += trainer.merge(folder, (_read_share(*share) for _, share in sorted(shares.items())))
    counts["bytes"] = sum(table.stat().st_size for table in tables.values())
    return Outcome(dict(counts), by_size_and_time(*written), {"shares": catalog_shares(planned)}, warnings)


def _shares_by_folder(job: Job, planned: PlannedHome) -> dict[Path, tuple[NativeTrainer, dict[int, tuple[Path, str]]]]:
    """For each trainer folder, by shard: the file that holds the shard's share, and its name in there."""
    folders: dict[Path, tuple[NativeTrainer, dict[int, tuple[Path, str]]]] = {}
    has_evicted = not job.recipe.keep_raw and job.store.owner() == job.fingerprints.validation
    for own in native_trainers() if has_evicted or not job.owns_raw else ():
        # A folder that has lost all its shards must not keep listing them.
        folders |= {index.parent: (own, {}) for index in job.trainer_folder.glob(f"*/part*/*/{own.index_name}")}
    for each_job, shards in planned:
        for each in shards:
            if (trainer := each_job.trainer) and (receipt := each.done.get("trajectory_index")):
                for name in receipt.notes["folders"]:
                    _, shares = folders.setdefault(each_job.trainer_folder / name, (trainer, {}))
                    shares.setdefault(each.shard.id, (each.steps["trajectory_index"].file("shares.json"), name))
    return folders


def _read_share(file: Path, name: str) -> Any:
    if (stored := read_document(file)) is None:
        raise damage_in(file)
    return stored["folders"][name]
