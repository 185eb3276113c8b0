"""The licence and credit that an export carries: its source's own, or none."""

import re
from pathlib import Path

from molmo_assets.documents import read_document
from molmo_assets.formats.description import EXPORT_FILE
from molmo_assets.source.layout import RELEASE
from molmo_assets.stages.fetching.listing import every_package
from molmo_assets.stages.job import Job

_AI2 = (
    f"Contains information from MolmoBot-data (https://huggingface.co/datasets/{RELEASE}) by the Allen "
    "Institute for AI (Ai2), which is made available under the ODC Attribution License (ODC-BY 1.0)."
)
_PROVISO = f"This export was not made straight from {RELEASE}. As far as its source holds that data:"
_FOLDERS_BELOW_A_SPLIT = 3  # A group, views, and one view.


def attribution(job: Job) -> dict[str, str | None]:
    source = job.recipe.source
    if job.store.origin.lower() == RELEASE:
        return {"licence": "ODC-BY-1.0", "credit": " ".join(filter(None, [_AI2, source.credit]))}
    if source.licence or source.credit:
        return {"licence": source.licence, "credit": source.credit}
    if source.format == "radym":
        return _of_an_earlier_export(job.store.raw)
    if source.repo or _is_laid_out_as_a_download(job):
        # It may be a copy of the release, whose licence demands the credit.
        return {"licence": "ODC-BY-1.0, for any MolmoBot-data in it", "credit": f"{_PROVISO} {_AI2}"}
    return {"licence": None, "credit": None}


def _is_laid_out_as_a_download(job: Job) -> bool:
    """Only the release's packages are sorted into parts. The simulator writes its houses without."""
    houses = (job.store.raw / package.path for _, packages in every_package(job) for package in packages)
    return any(re.fullmatch(r"part\d+", house.parent.parent.name) for house in houses)


def _of_an_earlier_export(folder: Path) -> dict[str, str | None]:
    around = (each / EXPORT_FILE for each in (folder, *folder.parents[:_FOLDERS_BELOW_A_SPLIT]))
    documents = filter(None, map(read_document, (*around, *sorted(folder.glob(f"*/{EXPORT_FILE}")))))
    stated = next(documents, {})
    return {key: value if isinstance(value := stated.get(key), str) else None for key in ("licence", "credit")}
