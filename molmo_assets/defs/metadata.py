"""Turns what a stage did, or why it could not, into what Dagster records."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import dagster as dg

from molmo_assets.core.errors import DamageFound, FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.stopping import Stopped
from molmo_assets.engine.receipts import Receipt
from molmo_assets.viewer.markdown import table

ERROR_KINDS: dict[str, type[MolmoAssetsError]] = {
    "damage": DamageFound,
    "fatal": FatalError,
    "usage": UsageError,
    "work": MolmoAssetsError,
}
_WARNINGS_KEPT = 20
_INTERNAL_NOTES = (
    "amended",
    "choice",
    "content",
    "rejections",
    "revision",
    "scanned",
    "scanned_counts",
    "shares",
    "unchecked",
)
_began: dict[tuple[str, str], float] = {}


@contextmanager
def explaining(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Times a step, and turns an error that we can explain into a failure with that sentence."""
    _began[_step_of(context)] = time.perf_counter()
    try:
        with explaining_os_errors("molmo-assets"):
            yield
    except MolmoAssetsError as error:
        kind = next(name for name, each in ERROR_KINDS.items() if isinstance(error, each))
        raise dg.Failure(str(error), metadata={"kind": kind}, allow_retries=False) from None
    except Stopped:
        raise dg.DagsterExecutionInterruptedError from None
    finally:
        del _began[_step_of(context)]


def report(
    context: dg.AssetExecutionContext,
    receipt: Receipt,
    data_version: str,
    shown: Mapping[str, Any] | None = None,
    checks: Sequence[dg.AssetCheckResult] = (),
) -> dg.MaterializeResult[Any]:
    """A None in `shown` hides that count."""
    metadata = metadata_of(receipt) | {"seconds": round(time.perf_counter() - _began[_step_of(context)], 3)}
    if receipt.warnings and not receipt.reused:
        context.log.warning("\n".join(receipt.warnings[:_WARNINGS_KEPT]))
    return dg.MaterializeResult(
        metadata={name: value for name, value in (metadata | dict(shown or {})).items() if value is not None},
        data_version=dg.DataVersion(data_version),
        check_results=checks,
    )


def metadata_of(receipt: Receipt) -> dict[str, Any]:
    """Dagster plots each number over time, and over the partitions."""
    # Traffic belongs to the run that caused it; the other counts describe the data.
    traffic = ("_fetched", "_uploaded")
    metadata: dict[str, Any] = {
        name: 0 if receipt.reused and name.endswith(traffic) else n for name, n in receipt.counts.items()
    }
    for name, note in receipt.notes.items():
        if note and name in ("reasons", "left_out"):
            metadata[name] = dg.MetadataValue.md(table(["reason", "episodes"], note.items()))
        elif note and name not in _INTERNAL_NOTES:
            metadata[name] = note if isinstance(note, str) else dg.MetadataValue.json(note)
    if warnings := receipt.warnings[:_WARNINGS_KEPT]:
        metadata["warnings"] = dg.MetadataValue.json(warnings)
    return metadata | {"reused": receipt.reused, "seconds": receipt.seconds}


def _step_of(context: dg.AssetExecutionContext) -> tuple[str, str]:
    return context.run.run_id, context.asset_key.to_user_string()
