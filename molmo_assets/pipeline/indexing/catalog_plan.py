"""What the catalog should hold now: the sound work of every recipe in the home."""

from typing import NamedTuple

from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.paths import manifest_file
from molmo_assets.engine.receipts import Step
from molmo_assets.io.parquet import is_readable
from molmo_assets.pipeline.planning import ShardPlan, catalog_share, catalog_step_for, plan, states_of
from molmo_assets.pipeline.table import CATALOG, INDEX, MANIFEST, SCOUTING, VALIDATION, upstream_of
from molmo_assets.recipe.registry import registered_recipes

PlannedHome = list[tuple[Job, list[ShardPlan]]]
_MERGED = (MANIFEST.name, SCOUTING.name, VALIDATION.name, INDEX.name)


class CatalogPlan(NamedTuple):
    step: Step
    home: PlannedHome
    left_out: list[str]
    """The recipes that have damaged files. Only its own run mends a recipe, so that must not stop another's."""


def plan_catalog(job: Job) -> CatalogPlan:
    """Where the recipes' verdicts differ, `raw`'s owner speaks."""
    recipes = (recipe for recipe in registered_recipes(job.home).recipes if recipe.name != job.recipe.name)
    others = [each for recipe in recipes if (each := Job.find(job.home, recipe))]
    foreign = set[str]().union(*map(_manifests_of, others)) - _manifests_of(job)
    damaged = {name for name in foreign if not is_readable(manifest_file(job.home, name))}
    left_out = {each.recipe.name for each in others if damaged & _manifests_of(each)}
    jobs = [job, *(each for each in others if each.recipe.name not in left_out)]
    jobs.sort(key=lambda each: (not each.owns_raw, each.recipe.name))
    planned = [(each, plan(each, check_files=False)) for each in jobs]
    for each, shards in planned if len(jobs) > 1 else ():
        for shard in shards:
            if _is_replaced(each, shard):
                shard.done.clear()
            elif _is_damaged(shard):  # Whoever asks, or two recipes' sensors would rebuild the catalog by turns.
                left_out.add(each.recipe.name)
                for stage in upstream_of(each.recipe, CATALOG.name):
                    shard.done.pop(stage, None)
    shares = list(catalog_shares(planned).items())
    return CatalogPlan(catalog_step_for(job, fingerprint(CATALOG.version, shares)), planned, sorted(left_out))


def catalog_shares(planned: PlannedHome) -> dict[str, str]:
    return {job.recipe.name: catalog_share(job, states_of(shards)) for job, shards in planned}


def _manifests_of(job: Job) -> set[str]:
    return {shard.manifest for shard in job.listed}


def _is_replaced(job: Job, planned: ShardPlan) -> bool:
    """Another recipe may have put another upload of a shard in its place."""
    was_uploaded_again = job.recipe.keep_raw and job.download_log(planned.shard).earlier_uploads()
    return bool(was_uploaded_again) and not planned.steps["downloaded"].is_intact()


def _is_damaged(planned: ShardPlan) -> bool:
    return not all(planned.steps[stage].is_intact(only_state=True) for stage in _MERGED if stage in planned.done)
