"""A recipe's stages called in turn, without Dagster, which costs more than they do on small data."""

from collections import Counter

from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import register
from molmo_assets.source.hub import Hub
from molmo_assets.source.retries import Patience
from molmo_assets.stages import agenda
from molmo_assets.stages.exporting import export, publish
from molmo_assets.stages.fetching import listing, snapshot
from molmo_assets.stages.fetching.fetch import Supply
from molmo_assets.stages.indexing import catalog, index
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import plan
from molmo_assets.stages.selecting import scouted, selection
from molmo_assets.stages.validating import validate


def run_bare(recipe_file, home, executor):
    """Returns how often each stage had work to do. The first error is raised."""
    home, recipe, quiet, work = Home.locate(home), read_recipe(recipe_file), Progress(), Counter()
    register(recipe, home)
    hub = Hub(recipe.source.repo, token=None, patience=Patience(first_wait_s=0.001)) if recipe.source.repo else None
    job, _ = snapshot.take_snapshot(home, recipe, hub)
    if recipe.select.episodes:
        work["selection"] += not selection.select_episodes(Supply(job, hub, executor, quiet)).reused
    job = Job.load(home, recipe)
    for shard in [each.shard for each in agenda.in_working_order(job, plan(job)) if each.pending]:
        supply, company = Supply(job, hub, executor, quiet), export.Company(recipe.exports)
        work["manifest"] += not listing.list_packages(job, shard).reused
        if recipe.select.is_used:
            work["scouted"] += not scouted.scout_shard(supply, shard).reused
        work["downloaded"] += not scouted.download_chosen(supply, shard).reused
        work["validation_mask"] += not validate.validate_shard(job, shard, executor, quiet).reused
        work["trajectory_index"] += not index.index_shard(job, shard, executor, quiet).reused
        for each in recipe.exports:
            work[each.shards_asset] += not export.export_shard(job, shard, each, executor, quiet, company).reused
    agenda.release_what_is_done(job)
    work["catalog"] += not catalog.build_catalog(job).reused
    for each in recipe.exports:
        work[each.name] += not publish.publish_export(job, each, quiet).reused
    return +work
