"""The stages of a recipe, in order. Plans, runs, `convert`, the sensors and the assets all follow from it.

No fingerprint holds the commit, which changes even for a README edit.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from molmo_assets.engine.stage import Basis, Scope, Stage, ancestors
from molmo_assets.recipe.settings import Export, Recipe


def _choice(basis: Basis) -> Sequence[str | None]:
    """Later stages follow the chosen packages and episodes, so a new filter leaves most shards as they are."""
    if "scouted" not in basis.steps:
        return None, None
    made = basis.receipt("scouted")
    return list(made.notes["choice"]) if made else basis.foreseen or ("unknown", "unknown")


def _choosing(basis: Basis) -> tuple[object, ...]:
    job, shard, manifest = basis.job, basis.shard, basis.steps["manifest"].fingerprint
    if job.recipe.select.has_picks and not job.scouts_picks:
        return manifest, (job.picks or {}).get(shard.key)
    is_distrusted = job.paths.full_scan_mark(shard).exists()
    if job.scouts_picks:
        return (
            manifest,
            (job.picks or {}).get(shard.key),
            is_distrusted,
            *job.fingerprints.catalog,
            *job.fingerprints.holdout,
        )
    return manifest, (
        job.recipe.select.where,
        job.commercial,
        job.fingerprints.validation,
        is_distrusted,
        *job.fingerprints.catalog,
        *job.fingerprints.holdout,
    )


def _used_episodes(basis: Basis) -> tuple[object, ...]:
    """A later release can correct verdicts. Only where it did are the stages that built on them redone."""
    judged, verdicts = basis.steps["validation_mask"].fingerprint, basis.receipt("validation_mask")
    amended = verdicts and verdicts.notes.get("amended")
    return [judged, amended] if amended else judged, _choice(basis)[1]


SNAPSHOT = Stage(
    "hub_snapshot",
    (),
    "recipe",
    "huggingface",
    "The source pinned to a commit. It adds a partition for each shard.",
    fetches=True,
)
SELECTION = Stage(
    "selection",
    ("hub_snapshot",),
    "recipe",
    "duckdb",
    "Exactly `select.episodes` valid episodes, or those of `select.from`. It adds their shards as partitions.",
    version=2,
    fetches=True,
    uses="validate",
)
MANIFEST = Stage(
    "manifest",
    ("selection",),
    "shard",
    "parquet",
    "The shard's packages and their byte ranges.",
    lambda basis: (basis.shard.key, basis.shard.content, basis.shard.rows),
)
SCOUTING = Stage(
    "scouted",
    ("manifest",),
    "shard",
    "duckdb",
    "The shard's episodes that `select` chooses, found without their videos.",
    _choosing,
    fetches=True,
)
DOWNLOAD = Stage(
    "downloaded",
    ("scouted",),
    "shard",
    "hdf5",
    "The shard's houses on disk, in the official layout.",
    lambda basis: (
        basis.steps["manifest"].fingerprint,
        basis.job.store.id,
        basis.job.fetched_cameras,
        _choice(basis)[0],
    ),
    fetches=True,
)
VALIDATION = Stage(
    "validation_mask",
    ("downloaded",),
    "shard",
    "ffmpeg",
    "A verdict on each episode, with a reason for each rejection.",
    lambda basis: (basis.steps["downloaded"].fingerprint, basis.job.fingerprints.validation),
    fetches=True,
    uses="validate",
    shared_folder="verdicts",
)
INDEX = Stage(
    "trajectory_index",
    ("validation_mask",),
    "shard",
    "json",
    "Masks, video names and stats for the MolmoBot trainer, and the shard's share of its index.",
    lambda basis: (*_used_episodes(basis), basis.job.prepares_trainer and [basis.job.owns_raw]),
)
COLUMNS = Stage(
    "columns",
    ("downloaded",),
    "shard",
    "python",
    "The values of the recipe's own columns. With `select`, scouting computes them.",
    lambda basis: (basis.steps["manifest"].fingerprint, basis.job.store.id, basis.job.fingerprints.columns),
    fetches=True,
)
CATALOG = Stage(
    "catalog",
    ("trajectory_index", "columns"),
    "merge",
    "parquet",
    "catalog/episodes.parquet, and the index and stats of each folder that the trainer reads.",
    version=3,
)
_COMMON = SNAPSHOT, SELECTION, MANIFEST, SCOUTING, DOWNLOAD, VALIDATION, INDEX, COLUMNS, CATALOG


def _of_export(name: str, format: str) -> tuple[Stage, Stage]:
    def wanted(basis: Basis) -> tuple[object, ...]:
        return *_used_episodes(basis), basis.job.fingerprints.exports[name]

    about = "The converted shards as one data set for each split, with export.json and episodes.parquet."
    return (
        Stage(
            f"{name}_shards",
            (INDEX.name,),
            "shard",
            format,
            "The shard's valid episodes, converted.",
            wanted,
            version=None,
            uses="convert",
            export=name,
        ),
        Stage(name, (f"{name}_shards",), "merge", format, about, version=None, export=name),
    )


def stages_of(recipe: Recipe, scope: Scope | None = None) -> tuple[Stage, ...]:
    select = recipe.select
    needed = {
        "selection": select.has_picks,
        "scouted": select.is_used,
        "columns": recipe.columns and not select.is_used,
    }
    unneeded = tuple(name for name, is_needed in needed.items() if not is_needed)
    return _table(unneeded, tuple((each.name, each.format) for each in recipe.exports), scope)


@cache
def _table(unneeded: tuple[str, ...], exports: tuple[tuple[str, str], ...], scope: Scope | None) -> tuple[Stage, ...]:
    """What followed a stage that is left out follows the one before, unless it does so already by another way."""
    skipped = {stage.name: stage.after for stage in _COMMON if stage.name in unneeded}
    common = [
        replace(
            stage,
            after=tuple(name for name in stage.after if name not in skipped)
            or skipped.get(next(iter(stage.after), ""), ()),
        )
        for stage in _COMMON
        if stage.name not in skipped
    ]
    stages = (*common, *(stage for each in exports for stage in _of_export(*each)))
    return tuple(stage for stage in stages if scope in (None, stage.scope))


def names_of(recipe: Recipe, scope: Scope) -> tuple[str, ...]:
    return tuple(stage.name for stage in stages_of(recipe, scope))


def upstream_of(recipe: Recipe, name: str) -> tuple[str, ...]:
    """The stages of a shard that this one builds on."""
    shard_stages = names_of(recipe, "shard")
    return tuple(each for each in ancestors(stages_of(recipe), name) if each in shard_stages)


def export_of(recipe: Recipe, stage: Stage) -> Export:
    return next(export for export in recipe.exports if export.name == stage.export)
