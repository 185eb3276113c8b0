"""`validation_mask`: a verdict on each episode of a shard, kept as rows of the catalog."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

import pyarrow as pa

from molmo_assets.catalog.package_table import PackageRows, PackageTable, Row
from molmo_assets.catalog.tables import EPISODES, episode_rows, read_episodes, with_export_split
from molmo_assets.core.errors import MISFITS, MolmoAssetsError, Reason
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step, by_content
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.parquet import reporting_damage, write_rows
from molmo_assets.pipeline.fetching.fetch import Context, fetch_once_more, recordings_of
from molmo_assets.pipeline.fetching.listing import chosen_episodes, chosen_packages, held_out_episodes
from molmo_assets.pipeline.planning import shard_steps, verdicts_file
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.running import run_stage
from molmo_assets.sources.packages import Package, natural_order
from molmo_assets.sources.verdicts import JudgeEach, describe_files, judge_described, judge_each
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.tally import Tally
from molmo_assets.validation.verdicts import FileVerdicts

WARN_ABOVE_INVALID = 0.25
_DAMAGE = (Reason.VIDEO_DAMAGED, Reason.VIDEO_UNREADABLE, Reason.DECODER_CRASHED, Reason.H5_UNREADABLE)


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


def validate_shard(context: Context, shard: Shard, judge: JudgeEach = judge_each) -> Receipt:
    job = context.job

    def work(step: Step) -> Outcome:
        before, known = context.bytes_read, judge_packages(context, {shard: chosen_packages(job, shard)}, judge)[shard]
        outcome = write_verdicts(job, shard, step, known)
        outcome.counts["bytes_fetched"] = context.bytes_read - before
        return outcome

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
    has_no_limit = job.recipe.validation.max_invalid is None and not job.recipe.select.episodes
    if reasons.total() > WARN_ABOVE_INVALID * len(rows) and has_no_limit:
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


def judge_packages(context: Context, wanted: Wanted, judge: JudgeEach = judge_each) -> dict[Shard, PackageTable]:
    """Judges those without verdicts of this release. They are on disk, and the caller has their shards' locks."""
    known = {shard: PackageTable(verdicts_file(context.job, shard), EPISODES) for shard in wanted}
    lacking = {shard: known[shard].lacking(packages) for shard, packages in wanted.items()}
    outdated = {shard: known[shard].outdated(packages) for shard, packages in wanted.items()}
    decoded = {row["episode_id"] for shard in wanted for row in known[shard].rows(outdated[shard]) if row["valid"]}
    found = _judge(context, {shard: [*lacking[shard], *outdated[shard]] for shard in wanted}, decoded, judge)
    for shard, findings in found.items():
        doubted = [package for package in lacking[shard] if _looks_damaged(findings[package.name])]
        if changed := fetch_once_more(context, shard, doubted):
            findings |= _judge(context, {shard: changed}, set(), judge)[shard]
        for package in outdated[shard]:
            now, before = findings[package.name], known[shard].rows([package])
            was_amended = known[shard].notes[package.name].get("amended")
            now.note["amended"] = was_amended or _usable(before) != _usable(now.rows)
        known[shard].add(findings)
    return known


def _judge(
    context: Context, wanted: Wanted, decoded: set[str], judge: JudgeEach
) -> dict[Shard, dict[str, PackageRows]]:
    job, executor, progress, rules = context.job, context.executor, context.progress, rules_of(context.job)
    due = [
        (shard, package, sorted(recordings_of(job, shard, package), key=lambda file: natural_order(str(file.path))))
        for shard, packages in wanted.items()
        for package in packages
    ]
    described = describe_files(job.source, (file for _, _, files in due for file in files), rules, executor)
    for denied in (each for each in described if each.is_machine_fault):
        raise MolmoAssetsError(f"{denied.file.path.parent.parent}: {denied.error}")
    progress.begin("validate", sum(len(each.episodes) for each in described), "episodes")
    judged = judge_described(
        job.source, described, rules, executor, progress, measured=True, decoded=decoded, judge=judge
    )
    found: dict[Shard, dict[str, PackageRows]] = defaultdict(dict)
    for shard, package, files in due:
        found[shard][package.name] = _finding(job, shard, package, [next(judged) for _ in files])
    return found


def _looks_damaged(finding: PackageRows) -> bool:
    return bool(finding.note["unreadable"]) or any(row["reason"] in _DAMAGE for row in finding.rows)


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


def read_verdicts(step: Step) -> pa.Table:
    with reporting_damage(path := step.file("parquet")):
        return read_episodes(path)


def judged_episodes(job: Job, shard: Shard) -> list[Row]:
    """The catalog rows of the shard's chosen packages, once they are validated. `used` is valid and chosen."""
    rows, chosen = read_verdicts(shard_steps(job, shard)["validation_mask"]), chosen_episodes(job, shard)
    marked = (
        row | {"chosen": chosen is None or row["episode_id"] in chosen}
        for row in with_export_split(rows, held_out_episodes(job, shard)).to_pylist()
    )
    return [row | {"used": row["valid"] and row["chosen"]} for row in marked]


def ref_of(job: Job, row: Row) -> EpisodeRef:
    return job.source.recording(row).key(row["traj"])
