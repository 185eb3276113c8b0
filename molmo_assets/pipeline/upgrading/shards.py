"""Brings all of one shard's earlier work up to this release."""

from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.upgrading.exports import upgrade_export
from molmo_assets.pipeline.upgrading.verdicts import upgrade_verdicts


def upgrade_shard(context: Context, shard: Shard) -> None:
    """Each earlier receipt is renewed, or else removed so that its stage runs again. It fetches nothing."""
    job = context.job
    with explaining_os_errors(job.home.root), job.lock(shard.key):
        upgrade_verdicts(context, shard)
        steps = shard_steps(job, shard)
        if steps["trajectory_index"].outdated_receipt():
            steps["trajectory_index"].forget()  # For finer quantiles. It opens no video.
        for export in job.recipe.exports:
            upgrade_export(context, export, shard, steps[export.shards_asset], steps["downloaded"])
