"""`catalog`: merges the shards' small results into the home's tables, indexes and aggregated stats."""

from collections import Counter, defaultdict
from pathlib import Path

from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.core.stats import Summaries
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, by_size_and_time
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document, write_json
from molmo_assets.pipeline.indexing.catalog_tables import column_owners, write_catalog_tables
from molmo_assets.pipeline.planning import PlannedHome, catalog_shares, catalog_step
from molmo_assets.sources.molmobot.layout import INDEX_FILE, STATS_FILE
from molmo_assets.sources.molmobot.trainer.index import IndexWriter


def build_catalog(job: Job) -> Receipt:
    with explaining_os_errors(job.home.root), job.home.lock("catalog"):
        step, planned = catalog_step(job)
        return step.bring_up_to_date(lambda: _merge(job, planned))


def _merge(job: Job, planned: PlannedHome) -> Outcome:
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
    for folder, shares in _shares_by_folder(job, planned).items():
        written += [folder / INDEX_FILE, folder / STATS_FILE]
        warnings += _merge_shares(folder, shares)
    counts["bytes"] = sum(table.stat().st_size for table in tables.values())
    return Outcome(dict(counts), by_size_and_time(*written), {"shares": catalog_shares(planned)}, warnings)


def _shares_by_folder(job: Job, planned: PlannedHome) -> dict[Path, dict[int, tuple[Path, str]]]:
    """For each trainer folder, by shard: the file that holds the shard's share, and its name in there."""
    shares: dict[Path, dict[int, tuple[Path, str]]] = defaultdict(dict)
    has_evicted = not job.recipe.keep_raw and job.store.owner() == job.fingerprints.validation
    if has_evicted or not job.owns_raw:
        # A folder that has lost all its shards must not keep listing them.
        shares |= {index.parent: {} for index in job.trainer_folder.glob(f"*/part*/*/{INDEX_FILE}")}
    for each_job, shards in planned:
        for each in shards:
            if receipt := each.done.get("trajectory_index"):
                for name in receipt.notes["folders"]:
                    share = each.steps["trajectory_index"].file("shares.json"), name
                    shares[each_job.trainer_folder / name].setdefault(each.shard.id, share)
    return shares


def _merge_shares(folder: Path, shares: dict[int, tuple[Path, str]]) -> list[str]:
    stats, seen = Summaries(), set[str]()  # Two recipes may see one house in two shards.
    with IndexWriter(folder / INDEX_FILE) as index:
        for _, (file, name) in sorted(shares.items()):
            if (stored := read_document(file)) is None:
                raise damage_in(file)
            stats.merge(Summaries.from_stored(stored["folders"][name]["stats"]))
            for house, files in stored["folders"][name]["index"].items():
                for path, lengths in files.items():
                    index.add(house, path, {} if path in seen else lengths)
                    seen.add(path)
        write_json(folder / STATS_FILE, stats.report())
    return [
        f"{folder / STATS_FILE} leaves out {name}: its width differs between episodes." for name in sorted(stats.ragged)
    ]
