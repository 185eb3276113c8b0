"""The function that does each stage's work. It stands apart from the table, which `status` must import quickly."""

from dataclasses import replace
from functools import partial

from molmo_assets.core.stopping import raise_if_stopped
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.stage import Stage
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.agenda import release_what_is_done
from molmo_assets.pipeline.exporting.destinations import require_destinations
from molmo_assets.pipeline.exporting.early import validate_and_convert
from molmo_assets.pipeline.exporting.export import SharedDecode, export_shard
from molmo_assets.pipeline.exporting.publish import publish_export
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.listing import list_packages
from molmo_assets.pipeline.fetching.snapshot import take_snapshot
from molmo_assets.pipeline.flight import end_download_turn
from molmo_assets.pipeline.forecasting.room import require_room
from molmo_assets.pipeline.indexing.catalog import build_catalog
from molmo_assets.pipeline.indexing.index import index_shard
from molmo_assets.pipeline.selecting.scouted import compute_columns, download_chosen, scout_shard
from molmo_assets.pipeline.selecting.selection import select_episodes
from molmo_assets.pipeline.table import COLUMNS, DOWNLOAD, INDEX, MANIFEST, SCOUTING, SELECTION, VALIDATION, export_of
from molmo_assets.recipe.registry import register
from molmo_assets.recipe.settings import Recipe


def begin(home: Home, recipe: Recipe, hub: Hub | None, *, only_lists: bool = False) -> tuple[Job, Receipt]:
    """The first stage, before which there is no Job. Unless it `only_lists`, all of the recipe's work follows."""
    require_destinations(recipe)
    register(recipe, home)  # The catalog covers the recipes that the home knows.
    job, receipt = take_snapshot(home, recipe, hub)
    if not only_lists:
        require_room(job)
    return job, receipt


def perform(
    stage: Stage, context: Context, key: str | None, shared_decode: SharedDecode, grace_s: float = 0
) -> Receipt:
    """`key` names the shard, for a stage that has one."""
    job, executor, progress = context.job, context.executor, context.progress
    if key is None:
        if stage.export:
            return publish_export(job, export_of(job.recipe, stage), executor, progress, grace_s)
        if stage.name == SELECTION.name:
            return select_episodes(context)
        if not job.out:
            register(job.recipe, job.home)  # A run in the UI may follow an edit without a new snapshot.
        release_what_is_done(job)
        return build_catalog(job)
    raise_if_stopped()
    shard, progress = job.shard(key), progress.of_shard(key)
    context = replace(context, progress=progress)
    if stage.export:
        return export_shard(job, shard, export_of(job.recipe, stage), executor, progress, shared_decode)
    receipt = {
        MANIFEST.name: partial(list_packages, job, shard),
        SCOUTING.name: partial(scout_shard, context, shard),
        DOWNLOAD.name: partial(download_chosen, context, shard),
        VALIDATION.name: partial(validate_and_convert, context, shard, shared_decode),
        INDEX.name: partial(index_shard, job, shard, executor, progress),
        COLUMNS.name: partial(compute_columns, context, shard),
    }[stage.name]()
    if stage.name == DOWNLOAD.name:
        end_download_turn()
    return receipt
