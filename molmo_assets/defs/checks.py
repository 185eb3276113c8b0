"""Asset checks."""

import dagster as dg

from molmo_assets.defs.resources import DecodeExecutor
from molmo_assets.errors import MolmoAssetsError
from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.settings import Export, Recipe
from molmo_assets.stages.verify import Verification, find_exports, verify_export

_PROBLEMS_SHOWN = 20


def verify_check(home: Home, recipe: Recipe, export: Export, progress: Progress) -> dg.AssetChecksDefinition:
    @dg.asset_check(asset=dg.AssetKey([recipe.name, export.name]), name="verify")
    def verify(executor: DecodeExecutor) -> dg.AssetCheckResult:
        """Every new or changed file has its checksum, and reads as its trainer expects."""
        report = Verification()
        try:
            for folder in find_exports(home.export(recipe.name, export.name)):
                memory = home.recipe_state(recipe.name) / "verified" / export.name / f"{folder.name}.json"
                verify_export(folder, report, executor.for_recipe(recipe.compute), progress, memory)
            problems = [f"{each['problem']}: {each['file']}: {each['detail']}" for each in report.problems]
        except MolmoAssetsError as error:
            problems = [str(error)]
        metadata = {
            "files": report.files,
            "bytes": report.bytes,
            "problems": dg.MetadataValue.json(problems[:_PROBLEMS_SHOWN]),
        }
        return dg.AssetCheckResult(passed=not problems, metadata=metadata)  # type: ignore[arg-type]

    return verify
