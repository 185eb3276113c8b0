"""`validation_mask`: a verdict on each episode of a shard, kept as rows of the catalog."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

from molmo_assets.catalog.package_table import PackageRows, PackageTable, Row
from molmo_assets.catalog.tables import EPISODES, episode_rows, read_episodes
from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import MISFITS, MolmoAssetsError, Reason
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step, by_content
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.parquet import write_rows
from molmo_assets.pipeline.fetching.fetch import recordings_of
from molmo_assets.pipeline.fetching.listing import chosen_episodes, chosen_packages
from molmo_assets.pipeline.planning import shard_steps, verdicts_file
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.running import run_stage
from molmo_assets.sources.packages import Package, natural_order
from molmo_assets.sources.verdicts import describe_files, judge_described
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.tally import Tally
from molmo_assets.validation.verdicts import FileVerdicts

WARN_ABOVE_INVALID = 0.25


def rules_of(job: Job) -> Rules:
    recipe, wanted = job.recipe, job.recipe.validation
    return Rules(
        wanted.min_steps,
        wanted.visibility,
        recipe.cameras,
        wanted.video,
        decoder=recipe.compute.decoder,
        trusted_masks=job.trusted_masks,
        requires_depth=False,
    )


def validate_shard(job: Job, shard: Shard, executor: Executor, progress: Progress) -> Receipt:
    def work(step: Step) -> Outcome:
        packages = chosen_packages(job, shard)
        return write_verdicts(job, shard, step, judge_packages(job, {shard: packages}, executor, progress)[shard])

    return run_stage(job, shard, "validation_mask", work)


def write_verdicts(job: Job, shard: Shard, step: Step, known: PackageTable) -> Outcome:
    packages = chosen_packages(job, shard)
    rows, notes = known.rows(packages), {package.name: known.notes[package.name] for package in packages}
    write_rows(step.file("parquet"), rows, EPISODES)
    reasons = Counter(row["reason"] for row in rows if not row["valid"])
    unreadable = {name: note["unreadable"] for name, note in notes.items() if note["unreadable"]}
    counts = {
        "files": sum(note["files"] for note in notes.values()),
        "episodes": len(rows),
        "valid": len(rows) - reasons.total(),
        "invalid": reasons.total(),
        "valid_steps": sum(row["steps"] for row in rows if row["valid"]),
        "unreadable_files": sum(map(len, unreadable.values())),
        "bytes": sum(package.size for package in packages),
    }
    unchecked = Tally(lacking_image_points=sum(note["unchecked"] for note in notes.values())).warnings()
    warnings = [f"{shard.key}: {warning}" for warning in (*chain(*unreadable.values()), *unchecked)]
    if reasons.total() > WARN_ABOVE_INVALID * len(rows) and not job.recipe.select.episodes:
        warnings.append(f"{shard.key}: {reasons.total()} of {len(rows)} episodes are invalid.")
    misfit = next((row["detail"] for row in rows if row["reason"] in MISFITS and not counts["valid"]), None)
    found = {
        "reasons": dict(reasons.most_common()),
        "unreadable_files": unreadable,
        "misfit": misfit,
        "amended": sorted(name for name, note in notes.items() if note.get("amended")),
        **Rejections.among(rows, chain(*unreadable.values())).note(),
    }
    return Outcome(counts, by_content(step.file("parquet")), found, [*warnings, misfit] if misfit else warnings)


def judge_packages(job: Job, wanted: Wanted, executor: Executor, progress: Progress) -> dict[Shard, PackageTable]:
    """Judges those without verdicts of this release. They are on disk, and the caller has their shards' locks."""
    known, rules = {shard: PackageTable(verdicts_file(job, shard), EPISODES) for shard in wanted}, rules_of(job)
    due = [
        (shard, package, sorted(recordings_of(job, shard, package), key=lambda file: natural_order(str(file.path))))
        for shard, packages in wanted.items()
        for package in (*known[shard].lacking(packages), *known[shard].outdated(packages))
    ]
    earlier = (row for shard, own in known.items() for row in own.rows(own.outdated(wanted[shard])))
    described = describe_files(job.source, (file for _, _, files in due for file in files), rules, executor)
    for denied in (each for each in described if each.is_machine_fault):
        raise MolmoAssetsError(f"{denied.file.path.parent.parent}: {denied.error}")
    progress.begin("validate", sum(len(each.episodes) for each in described), "episodes")
    decoded = {row["episode_id"] for row in earlier if row["valid"]}
    judged = judge_described(job.source, described, rules, executor, progress, measured=True, decoded=decoded)
    found: dict[Shard, dict[str, PackageRows]] = defaultdict(dict)
    for shard, package, files in due:
        found[shard][package.name] = finding = _finding(job, shard, package, [next(judged) for _ in files])
        if note := known[shard].notes.get(package.name):
            before = known[shard].rows([package])
            finding.note["amended"] = note.get("amended") or _usable(before) != _usable(finding.rows)
    for shard, each in found.items():
        known[shard].add(each)
    return known


def _usable(rows: Iterable[Row]) -> set[tuple[str, str]]:
    """All of the verdicts that later stages build on."""
    return {(row["episode_id"], row["robot"]) for row in rows if row["valid"]}


def _finding(job: Job, shard: Shard, package: Package, files: list[FileVerdicts]) -> PackageRows:
    tally, place = Tally(), {"shard_id": shard.id, "source": job.store.origin, "package": package.path}
    rows: list[Row] = []
    for verdicts in files:
        tally.add(verdicts)
        rows += episode_rows(verdicts, h5=verdicts.file.path.relative_to(job.store.raw).as_posix(), **place)
    for killed in (row for row in rows if row["reason"] == Reason.WORKER_KILLED):
        raise MolmoAssetsError(f"{shard.key}: {killed['detail']}")
    note = {"files": tally.files, "unreadable": tally.unreadable_files, "unchecked": tally.lacking_image_points}
    return PackageRows(rows, note)


def judged_episodes(job: Job, shard: Shard) -> list[Row]:
    """The catalog rows of the shard's chosen packages, once they are validated. `used` is valid and chosen."""
    rows, chosen = (
        read_episodes(shard_steps(job, shard)["validation_mask"].file("parquet")),
        chosen_episodes(job, shard),
    )
    marked = (row | {"chosen": chosen is None or row["episode_id"] in chosen} for row in rows.to_pylist())
    return [row | {"used": row["valid"] and row["chosen"]} for row in marked]


def ref_of(job: Job, row: Row) -> EpisodeRef:
    return job.source.recording(row).key(row["traj"])
