"""A recipe in a home, as of its latest snapshot: all that a stage needs to know."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import MolmoAssetsError, suggest
from molmo_assets.core.keys import Recording
from molmo_assets.core.robots import MOVE_GROUPS
from molmo_assets.engine.fingerprints import Fingerprints
from molmo_assets.engine.paths import Paths
from molmo_assets.engine.pins import Pins
from molmo_assets.engine.raw_store import RawStore
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home
from molmo_assets.io.locks import FileLock, holding_all
from molmo_assets.recipe.settings import Recipe, TrustedMasks
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.download_log import DownloadLog
from molmo_assets.sources.packages import HELDOUT, split_folder
from molmo_assets.sources.trainers import NativeTrainer, native_trainer

if TYPE_CHECKING:
    from molmo_assets.sources.base import Source


@dataclass(frozen=True)
class Job:
    home: Home
    recipe: Recipe
    store: RawStore
    commit: str | None
    listed: tuple[Shard, ...]
    """All that the recipe's `source` covers: see `shards`."""
    commercial: str | None = None
    """Names the stored copy of the list of commercial episodes."""
    unread_splits: tuple[str, ...] = field(default=(), kw_only=True)
    """Those that a folder has and `source.splits` leaves out."""
    is_provisional: bool = field(default=False, kw_only=True)
    """Whether the snapshot knows only the files that `hf download` had fetched, and not all of the repo's."""
    offline_remark: str | None = field(default=None, kw_only=True, compare=False)
    """Only on the job that has just looked at the source, and found the hub out of reach."""
    out: Path | None = None
    """For `convert`: where the one export goes, in place of the home."""
    trusted_masks: TrustedMasks = "shipped"
    pins: Pins = field(default_factory=Pins, compare=False)

    @classmethod
    def find(cls, home: Home, recipe: Recipe) -> "Job | None":
        """None if the recipe has had no snapshot since its `source` was last changed."""
        snapshot = read_document(home.recipe_state(recipe.name) / "snapshot.json")
        if not snapshot or snapshot["source"] != source_fingerprint(recipe):
            return None
        store = RawStore.load(home, snapshot["store"])
        shards = tuple(Shard(**fields) for fields in snapshot["shards"])
        if store is None:
            return None
        job = cls(home, recipe, store, snapshot["commit"], shards, snapshot["commercial"])
        unread = tuple(snapshot.get("unread_splits", ()))
        return replace(job, unread_splits=unread, is_provisional=snapshot.get("is_provisional", False))

    @classmethod
    def load(cls, home: Home, recipe: Recipe, pins: Pins | None = None) -> "Job":
        """`pins` are those of the run, whose stages each load the job anew."""
        if job := cls.find(home, recipe):
            return replace(job, pins=pins) if pins else job
        raise MolmoAssetsError(
            f"{recipe.label} has no snapshot of its present source. Materialize {recipe.name}/hub_snapshot first."
        )

    def save(self) -> None:
        fields = {
            "source": source_fingerprint(self.recipe),
            "store": self.store.id,
            "commit": self.commit,
            "shards": self.listed,
            "commercial": self.commercial,
            "unread_splits": self.unread_splits,
            "is_provisional": self.is_provisional,
        }
        write_document(self.state / "snapshot.json", fields)

    @cached_property
    def state(self) -> Path:
        return self.home.recipe_state(self.recipe.name)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.recipe, self.trusted_masks)

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.home, self.recipe, self.store, self.fingerprints, self.out)

    @cached_property
    def source(self) -> "Source":
        from molmo_assets.sources.base import load_source  # `status` must not pay for numpy.

        return load_source(self.store.raw, self.recipe.source, self.recipe.cameras)

    @property
    def is_folder(self) -> bool:
        return self.recipe.source.folder is not None

    @property
    def source_remarks(self) -> list[str]:
        source, unread = self.recipe.source, self.unread_splits
        remedy = f"To read all, write `source.splits: [{', '.join((*source.splits, *unread))}]`."
        remarks = [f"{source.folder} also has {' and '.join(unread)}, which is left out. {remedy}"] if unread else []
        if self.is_provisional:
            remarks.append(f"No list of the files of {source.repo} is on disk, so only those that were fetched count.")
        return [*filter(None, [self.offline_remark]), *remarks]

    @cached_property
    def selection_wanted(self) -> str:
        """The fingerprint of all that can change which episodes the asset `selection` takes."""
        shards = [(shard.key, shard.content, shard.rows) for shard in self.listed]
        settings = (
            self.recipe.select.changed(leave_out=("holdout",)),
            self.fingerprints.validation,
            self.commercial,
            self.store.id,
        )
        more = *self.fingerprints.catalog, *["depth"] * self.recipe.exports_depth, *self.fingerprints.episode_list
        return fingerprint(*settings, shards, *more)

    @cached_property
    def picks(self) -> dict[str, dict[str, Any]] | None:
        """By shard, what the `selection` asset took; None if that is out of date, or the recipe has none."""
        stored = read_document(self.state / "picks.json") if self.recipe.select.has_picks else None
        return stored["shards"] if stored and stored["fingerprint"] == self.selection_wanted else None

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        """The partitions. With a quota or a list, they are the shards that it draws on."""
        if not self.recipe.select.has_picks:
            return self.listed
        return tuple(shard for shard in self.listed if shard.key in (self.picks or ()))

    def shard(self, key: str) -> Shard:
        by_key = {shard.key: shard for shard in self.shards}
        if self.recipe.select.has_picks and self.picks is None:
            raise MolmoAssetsError(f"{self.recipe.name}/selection is missing or out of date. Materialize it first.")
        if key not in by_key:
            raise MolmoAssetsError(f"{self.recipe.label} has no shard {key} now. {suggest(key, list(by_key)[:50])}")
        return by_key[key]

    @property
    def scouts_picks(self) -> bool:
        """Whether the recipe needs to know more of the picked episodes than `selection` had to."""
        select = self.recipe.select
        return select.has_picks and bool(select.holdout or (select.from_ and self.recipe.columns))

    def holds_out_of(self, shard: Shard) -> bool:
        """Other splits stay as the source has them, so that scores on them can be compared."""
        return self.recipe.select.holdout is not None and shard.split == "train"

    def export_splits(self, *shards: Shard) -> list[str]:
        """Those that the shards' episodes can go to."""
        return sorted({shard.split for shard in shards}) + [HELDOUT] * any(map(self.holds_out_of, shards))

    @property
    def trainer(self) -> NativeTrainer | None:
        return native_trainer(self.recipe.source.format)

    @property
    def prepares_trainer(self) -> bool:
        """It reads raw files, so without them there is nothing to make ready for it."""
        return self.recipe.keep_raw and self.trainer is not None

    def download_log(self, shard: Shard, *, strict: bool = False) -> DownloadLog:
        return replace(self.store.download_log(shard.key, shard.content), is_strict=strict)

    def lock(self, shard_key: str) -> FileLock:
        """Recipes that share a shard take turns on it."""
        return self.home.lock(f"{self.store.id}/{shard_key}")

    def locks(self, shards: Iterable[Shard]) -> AbstractContextManager[None]:
        """In one order, so that of two runs that want the same shards, one gets them."""
        return holding_all([self.lock(key) for key in sorted(shard.key for shard in shards)])

    @cached_property
    def fetched_cameras(self) -> list[str] | None:
        """Which videos to keep. A file's name does not tell its robot, so these are of all that there may be."""
        chosen, configs = self.recipe.cameras, {shard.config.lower() for shard in self.listed}
        named = [[robot for robot in MOVE_GROUPS if config.startswith(robot)] for config in configs]
        robots = set().union(*named) if all(named) else MOVE_GROUPS
        by_robot = [cameras_for(chosen, robot) for robot in robots]
        if chosen is None or None in by_robot:
            return None
        return sorted({name for names in chosen.values() for name in names})

    @cached_property
    def owns_raw(self) -> bool:
        """Whether this recipe's masks, index and stats go into `raw/`. A user's own folder is never written to."""
        is_for_all = not self.is_folder and not self.recipe.select.is_used
        return is_for_all and self.store.owner() in (None, self.fingerprints.validation)

    @property
    def trainer_folder(self) -> Path:
        return self.store.raw if self.owns_raw else self.home.trainer(self.recipe.name)

    def trainer_file(self, file: Recording) -> Path:
        return self.trainer_folder / split_folder(file.config, file.part, file.split) / file.house / file.path.name


def source_fingerprint(recipe: Recipe) -> str:
    return fingerprint(recipe.source.identity(), recipe.select.commercial_only)
