"""A stage, as a row of a table; and what follows from such a table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt, Step
from molmo_assets.engine.shards import Shard

Scope = Literal["recipe", "shard", "merge"]
"""Once before the shards, once for each, or once over those that are ready."""


@dataclass
class Basis:
    """What a shard's earlier stages have settled, for the fingerprint of the next."""

    job: Job
    shard: Shard
    foreseen: list[str] | None = None
    """For a look ahead: the choice of packages and episodes that is not made yet."""
    steps: dict[str, Step] = field(default_factory=dict)
    _receipts: dict[str, Receipt | None] = field(default_factory=dict)

    def receipt(self, stage: str) -> Receipt | None:
        if stage not in self._receipts:
            self._receipts[stage] = self.steps[stage].receipt()
        return self._receipts[stage]


@dataclass(frozen=True)
class Stage:
    name: str
    """Of its asset and its receipts."""
    after: tuple[str, ...]
    scope: Scope
    kind: str
    """Its icon in Dagster."""
    about: str
    wanted: Callable[[Basis], tuple[object, ...]] = lambda _: ()
    """All that can change a shard's result."""
    version: int | None = 1
    """Raise it when the same input gives another result, and this stage and those after it are redone."""
    fetches: bool = False
    uses: Literal["files", "validate", "convert"] = "files"
    """What its tasks need of a worker."""
    shared_folder: str | None = None
    """For a stage whose results serve every recipe with the same settings: where the source keeps them."""
    export: str | None = None


def steps_of(stages: Iterable[Stage], basis: Basis) -> dict[str, Step]:
    job, key = basis.job, basis.shard.key
    for stage in stages:
        wanted = fingerprint(stage.version, *stage.wanted(basis))
        shared = stage.shared_folder and f"{job.store.state}/{stage.shared_folder}/{key}/{wanted}"
        basis.steps[stage.name] = Step(wanted, shared or f"{job.state}/{stage.name}/{key}", job.home.root)
    return basis.steps


def ancestors(stages: Sequence[Stage], name: str) -> tuple[str, ...]:
    """In the table's order."""
    found = {name}
    for stage in reversed(stages):
        found.update(stage.after if stage.name in found else ())
    return tuple(stage.name for stage in stages if stage.name in found - {name})
