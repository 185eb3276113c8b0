"""Brings all of one shard's earlier work up to this release."""

from molmo_assets.errors import explaining_os_errors
from molmo_assets.stages.fetching.fetch import Supply
from molmo_assets.stages.job import Shard
from molmo_assets.stages.plan import shard_steps
from molmo_assets.stages.upgrading.exports import upgrade_export
from molmo_assets.stages.upgrading.verdicts import upgrade_verdicts


def upgrade_shard(supply: Supply, shard: Shard) -> None:
    """Each earlier receipt is renewed, or else removed so that its stage runs again. It fetches nothing."""
    job = supply.job
    with explaining_os_errors(job.home.root), job.lock(shard.key):
        upgrade_verdicts(supply, shard)
        steps = shard_steps(job, shard)
        if steps["trajectory_index"].outdated_receipt():
            steps["trajectory_index"].forget()  # For finer quantiles. It opens no video.
        for export in job.recipe.exports:
            upgrade_export(supply, export, shard, steps[export.shards_asset], steps["downloaded"])
