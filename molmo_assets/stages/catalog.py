"""`catalog`: merges the shards' small results into the home's tables, indexes and aggregated stats."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.catalog.tables import EPISODES, PACKAGES, read_table, write_tables
from molmo_assets.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.files import read_document, write_json
from molmo_assets.quality.index import IndexWriter
from molmo_assets.quality.summary import Summaries
from molmo_assets.source.layout import INDEX_FILE, STATS_FILE
from molmo_assets.source.manifest import by_shard, in_parts, packages_of
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import PlannedHome, ShardPlan, catalog_step
from molmo_assets.stages.receipts import Outcome, Receipt, by_size_and_time


def build_catalog(job: Job) -> Receipt:
    with explaining_os_errors(job.home.root), job.home.lock("catalog"):
        step, planned = catalog_step(job)
        return step.bring_up_to_date(lambda: _merge(job, planned))


def _merge(job: Job, planned: PlannedHome) -> Outcome:
    episodes, packages = job.home.catalog / "episodes.parquet", job.home.catalog / "packages.parquet"
    counts: Counter[str] = Counter(episodes=0, valid=0, packages=0)
    write_tables(episodes, _episode_tables(planned, counts), EPISODES)
    write_tables(packages, _package_tables(planned, counts), PACKAGES)
    written, warnings = [episodes, packages], []
    for folder, shares in _shares_by_folder(job, planned).items():
        written += [folder / INDEX_FILE, folder / STATS_FILE]
        warnings += _merge_shares(folder, shares)
    counts["bytes"] = episodes.stat().st_size + packages.stat().st_size
    return Outcome(dict(counts), by_size_and_time(*written), warnings=warnings)


def _episode_tables(planned: PlannedHome, counts: Counter[str]) -> Iterator[pa.Table]:
    verdict_files: dict[tuple[str, str, str], dict[Path, int]] = defaultdict(dict)
    for job, shards in planned:
        for each in (each for each in shards if "validation_mask" in each.done):
            file = each.steps["validation_mask"].file("parquet")
            verdict_files[job.store.id, each.shard.config, each.shard.split].setdefault(file, each.shard.id)
    for _, files in sorted(verdict_files.items()):
        shard_of: dict[str, int] = {}
        for file, shard_id in sorted(files.items(), key=lambda entry: entry[1]):
            table = read_table(file)
            ids = table["episode_id"].to_pylist()
            for row, episode_id in enumerate(ids):
                if shard_of.get(episode_id, shard_id) != shard_id:
                    raise MolmoAssetsError(
                        f"{table['h5'][row]} is in shard {shard_of[episode_id]} and in shard {shard_id}, so one "
                        "replaced the other on disk. If the repo has changed, run every recipe of this home again."
                    )
            table = table.filter(pa.array([episode_id not in shard_of for episode_id in ids], pa.bool_()))
            shard_of.update(dict.fromkeys(ids, shard_id))
            counts.update(episodes=len(table), valid=pc.sum(table["valid"]).as_py() or 0)
            yield table


def _package_tables(planned: PlannedHome, counts: Counter[str]) -> Iterator[pa.Table]:
    listed: dict[tuple[str, str, str], list[tuple[Job, list[ShardPlan]]]] = defaultdict(list)
    for job, shards in planned:
        for config, split in dict.fromkeys((each.shard.config, each.shard.split) for each in shards):
            own = [each for each in shards if (each.shard.config, each.shard.split) == (config, split)]
            listed[job.store.id, config, split].append((job, own))
    for (_, config, split), listings in sorted(listed.items(), key=lambda entry: entry[0]):
        rows: dict[str, dict[str, object]] = {}
        for job, shards in listings:
            manifest = in_parts(read_table(job.manifest_file(shards[0].shard)), job.recipe.source.parts)
            packages = by_shard(packages_of(manifest, config, split))
            for each in shards:
                verdicts = each.done.get("validation_mask")
                state = "validated" if verdicts else "downloaded" if "downloaded" in each.done else "pending"
                unreadable = verdicts.notes["unreadable_files"] if verdicts else {}
                for package in packages[each.shard.id]:
                    if rows.get(package.name, {}).get("state", "pending") == "pending" or verdicts:
                        fields = {name: getattr(package, name, None) for name in PACKAGES.names}
                        found = {
                            "unreadable_files": unreadable.get(package.name, []),
                            "source": job.store.origin,
                        }
                        rows[package.name] = fields | found | {"state": state}
        counts.update(packages=len(rows))
        yield pa.Table.from_pylist(list(rows.values()), PACKAGES)


def _shares_by_folder(job: Job, planned: PlannedHome) -> dict[Path, dict[int, tuple[Path, str]]]:
    """For each trainer folder, by shard: the file that holds the shard's share, and its name in there."""
    # A folder that has lost all its shards must not keep listing them.
    indexed = job.trainer_folder.glob(f"*/part*/*/{INDEX_FILE}")
    shares: dict[Path, dict[int, tuple[Path, str]]] = defaultdict(dict)
    for index in indexed if job.trainer_folder != job.store.raw else ():
        shares[index.parent] = {}
    for each_job, shards in planned:
        for each in shards:
            if receipt := each.done.get("trajectory_index"):
                for name in receipt.notes["folders"]:
                    share = each.steps["trajectory_index"].file("shares.json"), name
                    shares[each_job.trainer_folder / name].setdefault(each.shard.id, share)
    return shares


def _merge_shares(folder: Path, shares: dict[int, tuple[Path, str]]) -> list[str]:
    stats = Summaries()
    with IndexWriter(folder / INDEX_FILE) as index:
        for _, (file, name) in sorted(shares.items()):
            if (stored := read_document(file)) is None:
                raise MolmoAssetsError(f"{file} is gone. Run its recipe again.")
            stats.merge(Summaries.from_stored(stored["folders"][name]["stats"]))
            for house, files in stored["folders"][name]["index"].items():
                for path, lengths in files.items():
                    index.add(house, path, lengths)
        write_json(folder / STATS_FILE, stats.report())
    return [
        f"{folder / STATS_FILE} leaves out {name}: its width differs between episodes." for name in sorted(stats.ragged)
    ]
