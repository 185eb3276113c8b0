"""The one rule for whether an export is up to date. Commands, sensors, checks and users' assets all ask it.

It is if its files are exactly those that the recipe calls for now, and they passed verification. Publishing
verifies before it writes its receipt, and a later verification that fails marks the files that it doubts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt, Step
from molmo_assets.io.documents import read_document
from molmo_assets.pipeline.exporting.listed_files import strays_in
from molmo_assets.pipeline.planning import States, plan, publish_step, states_of
from molmo_assets.recipe.settings import Export


@dataclass(frozen=True)
class Standing:
    step: Step
    why_not: str | None
    """None if it is up to date."""
    receipt: Receipt | None = None
    """If it is published as it should be, though perhaps without some shards."""
    is_damaged: bool = False
    has_failed: bool = False
    is_waiting: bool = False
    """Whether publishing cannot help until a shard is converted."""


def standing_of(
    job: Job, export: Export, shards: Sequence[States] | None = None, *, are_intact: bool = False
) -> Standing:
    """`are_intact` is for a caller that has just looked at the shards' files."""
    shards = states_of(plan(job, check_files=False)) if shards is None else shards
    step, stage = publish_step(job, export, shards), export.shards_asset
    ready = {shard.key: each[stage][0] for shard, each in zip(job.shards, shards, strict=True) if each[stage][1]}
    for key, wanted in () if are_intact else ready.items():
        if not Step(str(wanted), f"{job.state}/{stage}/{key}", job.home.root).is_intact():
            return Standing(step, f"files of {key} are missing or damaged.", is_damaged=True, is_waiting=True)
    incomplete = f"{len(shards) - len(ready):,} of its {len(shards):,} shards are not ready."
    if (receipt := step.receipt()) is None:
        if (tried := read_document(step.file("failure.json"))) and tried["fingerprint"] == step.fingerprint:
            return Standing(step, tried["error"], has_failed=not tried["waits"], is_waiting=tried["waits"])
        return Standing(step, incomplete if len(ready) < len(shards) else "it is not published as the recipe is now.")
    if not step.is_intact():
        return Standing(step, "files that list it are missing or damaged.", is_damaged=True)
    for split in receipt.notes["splits"]:
        folder, count = job.paths.export_folder(export, split), receipt.notes.get("scanned_counts", {}).get(split)
        for name in strays_in(folder, receipt.notes["scanned"], count):
            return Standing(step, f"a trainer would read {folder / name}, which is not of it.", is_damaged=True)
    return Standing(step, incomplete if len(ready) < len(shards) else None, receipt)
