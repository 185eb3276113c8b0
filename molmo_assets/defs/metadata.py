"""Turns what a stage did, or why it could not, into what Dagster records."""

import time
from collections.abc import Callable
from typing import Any

import dagster as dg

from molmo_assets.errors import FatalError, MolmoAssetsError, UsageError
from molmo_assets.stages.receipts import Receipt

ERROR_KINDS: dict[str, type[MolmoAssetsError]] = {
    "fatal": FatalError,
    "usage": UsageError,
    "work": MolmoAssetsError,
}
_WARNINGS_KEPT = 20


def report(context: dg.AssetExecutionContext, stage: Callable[[], Receipt]) -> dg.MaterializeResult[Any]:
    began = time.perf_counter()
    try:
        receipt = stage()
    except MolmoAssetsError as error:
        kind = next(name for name, each in ERROR_KINDS.items() if isinstance(error, each))
        raise dg.Failure(str(error), metadata={"kind": kind}, allow_retries=False) from None

    # Traffic belongs to the run that caused it; the other counts describe the data.
    counts = {name: 0 if receipt.reused and name.endswith("_fetched") else n for name, n in receipt.counts.items()}
    metadata: dict[str, Any] = {
        **counts,
        "seconds": round(time.perf_counter() - began, 3),
        "reused": receipt.reused,
    }
    for name, note in receipt.notes.items():
        if note:
            metadata[name] = note if isinstance(note, str) else dg.MetadataValue.json(note)
    if warnings := receipt.warnings[:_WARNINGS_KEPT]:
        metadata["warnings"] = dg.MetadataValue.json(warnings)
        context.log.warning("\n".join(warnings))
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(receipt.fingerprint))
