"""Removes from `trainer/<recipe>/` what the recipe no longer uses: the trainer can read it without the index."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Step
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.planning import plan
from molmo_assets.sources.trainers import native_trainers

_STAGE = "trajectory_index"


def note_dropped(job: Job, step: Step, kept: Iterable[Path]) -> None:
    """Call it before the step records its new files. They are not removed yet: a house may be changing shards."""
    if dropped := (_listed(job, step.file("outputs.json")) | _listed(job, step.file("dropped.json"))) - set(kept):
        names = sorted(path.relative_to(job.home.root).as_posix() for path in dropped)
        write_document(step.file("dropped.json"), {"files": names})


def prune_trainer_folder(job: Job) -> None:
    folder, keys = job.state / _STAGE, {shard.key for shard in job.shards}
    listings = list(folder.glob("*/*/*.outputs.json"))
    departed = [path for path in listings if path.relative_to(folder).as_posix().rsplit(".", 2)[0] not in keys]
    records = [*folder.glob("*/*/*.dropped.json"), *departed]
    swept = folder / "swept.json"  # It goes with the records, if those are lost.
    if (not records and swept.exists()) or not all(_STAGE in each.done for each in plan(job, check_files=False)):
        return
    present = job.home.trainer(job.recipe.name).glob("*/part*/*/*/*")
    suffixes = {suffix for trainer in native_trainers() for suffix in trainer.suffixes}
    unwanted = {path for path in present if path.suffix in suffixes}
    unwanted.update(*(_listed(job, record) for record in records))
    for listing in set(listings) - set(departed):
        unwanted -= _listed(job, listing)
    for path in unwanted:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()
    for record in records:
        record.with_name(record.name.replace("outputs", "receipt")).unlink(missing_ok=True)
        record.unlink(missing_ok=True)
    write_document(swept, {})


def _listed(job: Job, record: Path) -> set[Path]:
    paths = map(job.home.root.joinpath, (read_document(record) or {"files": ()})["files"])
    return {path for path in paths if path.is_relative_to(job.home.trainer(job.recipe.name))}
