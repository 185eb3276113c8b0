"""Where an episode came from, and which export files hold it."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.engine.job import Job
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.export_file import read_description
from molmo_assets.io.home import Home
from molmo_assets.pipeline.exporting.listed_files import listed_files
from molmo_assets.sources.base import source_class
from molmo_assets.sources.packages import HELDOUT
from molmo_assets.viewer.finding import Found, Record, rows_starting_with


@dataclass(frozen=True)
class Exported:
    recipe: str
    export: str
    folder: Path
    commit: str | None
    keys: list[str]
    files: list[str]
    """Below `folder`."""
    episode_index: int | None
    left_out: str | None
    """Why a valid episode is not in it."""


@dataclass(frozen=True)
class Lineage:
    source: str
    commit: str | None
    shard: str | None
    """Its path in the repo. Only MolmoBot's shards are files, in which a package has a byte range."""
    package: str | None
    offset: int | None
    size: int | None
    h5: str | None
    traj: int | None
    exports: list[Exported]


def trace(home: Home, found: Found) -> tuple[Lineage, list[str]]:
    """Also returns a sentence for each table that cannot be read."""
    row, problems, exports = found.row, [], []
    is_folder = Path(row["source"]).is_absolute()
    commit, package = None, None
    try:
        commit, package = (None, None) if is_folder else _place(home, found)
    except MolmoAssetsError as error:
        problems.append(str(error))
    for job in found.jobs:
        for export in job.recipe.exports:
            for split in dict.fromkeys([row["split"], HELDOUT]):
                try:
                    folder = home.export(job.recipe.name, export.name) / split
                    exports.append(_exported(job.recipe.name, export.name, folder, row["episode_id"]))
                except MolmoAssetsError as error:
                    problems.append(str(error))
    shard = None if is_folder else source_class().archive(row | {"shard_id": (package or row)["shard_id"]})
    package = package if shard else None
    lineage = Lineage(
        source=row["source"],
        commit=commit,
        shard=shard,
        package=None if is_folder else row["package"],
        offset=package["offset"] if package else None,
        size=package["size"] if package else None,
        h5=row["h5"],
        traj=row["traj"],
        exports=[each for each in exports if each],
    )
    return lineage, problems


def listed_package(job: Job, row: Record) -> Record | None:
    """Its row in the manifest of the job's commit."""
    shard = next(each for each in job.listed if (each.config, each.split) == (row["config"], row["split"]))
    listed = rows_starting_with(job.paths.manifest_file(shard), "path", row["package"] or "")
    return next((each for each in listed if (each["path"], each["part"]) == (row["package"], row["part"])), None)


def _place(home: Home, found: Found) -> tuple[str | None, Record | None]:
    """A commit, and the package's row in that very commit's manifest. The catalog may be of an earlier one."""
    row = found.row
    for job in found.jobs[:1]:
        return job.commit, listed_package(job, row)
    wanted = {name: row[name] for name in ("source", "config", "split", "part", "shard_id")} | {"path": row["package"]}
    listed = rows_starting_with(home.catalog / "packages.parquet", "path", row["package"] or "")
    matches = [each for each in listed if wanted.items() <= each.items()]
    # Two revisions can put it at two places, and the wrong range is worse than none.
    return None, matches[0] if len({(each["offset"], each["size"]) for each in matches}) == 1 else None


def _exported(recipe: str, export: str, folder: Path, episode_id: str) -> Exported | None:
    if not (folder / EXPORT_FILE).is_file():
        return None
    if (document := read_description(folder)) is None:
        raise damage_in(folder / EXPORT_FILE)
    commit = document["source"].get("commit")
    for row in rows_starting_with(folder / EPISODES_FILE, "episode_id", episode_id):
        # The table names one file for each sample. The files that go with it differ only in their folder and ending.
        below, kin = "" if row["group"] == "." else f"{row['group']}/", set(map(_kin, row["files"]))
        listed = (name for piece in listed_files(folder) for name in piece)
        files = {name for name in listed if name.startswith(below) and _kin(name) in kin}
        return Exported(
            recipe, export, folder, commit, row["keys"], sorted(files.union(row["files"])), row["episode_index"], None
        )
    reasons = (each["detail"] for each in document["skipped"] if each["episode_id"] == episode_id)
    return next((Exported(recipe, export, folder, commit, [], [], None, reason) for reason in reasons), None)


def _kin(name: str) -> tuple[str, ...]:
    """LeRobot's file names recur in each `chunk-N` folder."""
    path = PurePosixPath(name)
    return (path.stem, *(part for part in path.parts[:-1] if part.startswith("chunk-")))
