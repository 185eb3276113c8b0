"""An export's `to:`, whether a repo on the hub or any other place."""

from collections import Counter
from collections.abc import Mapping

from molmo_assets.core.errors import UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.formats.registry import load_format
from molmo_assets.io.export_file import read_description
from molmo_assets.io.storage import Location
from molmo_assets.pipeline.exporting import upload
from molmo_assets.pipeline.exporting.hub_upload import HubRepo, repo_named_by
from molmo_assets.pipeline.exporting.mirror import holds_a_complete_export, owner_of
from molmo_assets.pipeline.exporting.owned_files import owned_splits
from molmo_assets.recipe.settings import Export, Recipe
from molmo_assets.sources.packages import HELDOUT


def require_destinations(recipe: Recipe) -> None:
    """Fails within seconds if an upload cannot work."""
    for export in (export for export in recipe.exports if export.to):
        if repo_named_by(export.to or ""):
            for split in (*recipe.source.splits, *[HELDOUT] * bool(recipe.select.holdout)):
                _repo(recipe, export, split).require_access()
        elif "private" in export.model_fields_set:
            raise UsageError(
                f"{recipe.label}: private: it holds for a whole repo, `hf://datasets/<owner>/<name>`, and "
                f"{export.to} is none. Change `to`, or remove the key."
            )
        else:
            upload.require_destination(export.to or "")


def is_mirrored(job: Job, export: Export, splits: list[str]) -> bool:
    def holds(split: str) -> bool:
        folder = job.paths.export_folder(export, split)
        if repo_named_by(export.to or ""):
            return _repo(job.recipe, export, split).holds(folder)
        return upload.is_uploaded(folder, _place(export, split), recipe=job.recipe.name)

    return not export.to or all(map(holds, splits))


def mirror(
    job: Job, export: Export, complete: Mapping[str, bool], counts: Counter[str], progress: Progress
) -> list[str]:
    """`complete` has the splits that are published. Returns warnings."""
    warnings, recipe, is_on_hub = [], job.recipe, repo_named_by(export.to or "")
    for split, is_complete in complete.items():
        folder, place = job.paths.export_folder(export, split), _place(export, split)
        repo = _repo(recipe, export, split) if is_on_hub else None
        if not is_complete and (
            repo.holds_a_complete_export() if repo else holds_a_complete_export(Location.of(place))
        ):
            warnings.append(f"{repo or place} keeps its complete export until this one is complete too.")
            continue
        sent = (
            repo.upload(folder, progress) if repo else upload.upload_export(folder, place, progress, recipe=recipe.name)
        )
        counts.update({name: sent[name] for name in ("files_uploaded", "bytes_uploaded")})
    kept = set(job.export_splits(*job.listed))
    if not is_on_hub:
        if (export.to or "").startswith("hf://"):
            warnings.append(
                f"{export.to} is a folder within a repo, so it is as public as that repo, with no card or tag. "
                "`hf://datasets/<owner>/<name>` makes a private repo with both."
            )
        upload.remove_other_splits(folder, export.to or "", kept, recipe=recipe.name)
        return warnings
    owner = owner_of((read_description(folder) or {}) | {"recipe": recipe.name})
    for split in sorted({"train", "val", *owned_splits(job, export)} - kept):
        _repo(recipe, export, split, is_tagged=False).withdraw(owner | {"split": split})
    if export.group_by and load_format(export).hub_tag:
        warnings.append(
            f"{export.to} has a data set in each group's folder. Download it, and give LeRobot one as root."
        )
    return warnings


def _place(export: Export, split: str) -> str:
    return f"{(export.to or '').rstrip('/')}/{split}"


def _repo(recipe: Recipe, export: Export, split: str, *, is_tagged: bool = True) -> HubRepo:
    """A reader takes a whole repo for one data set, so each split has its own."""
    name = f"{repo_named_by(export.to or '')}{'' if split == 'train' else f'-{split}'}"
    return HubRepo(name, export.private, load_format(export).hub_tag if is_tagged else None, recipe.name)
