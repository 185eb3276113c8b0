"""A recipe in a home, as of its latest snapshot: all that a stage needs to know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from molmo_assets.digests import fingerprint
from molmo_assets.documents import read_document, write_document
from molmo_assets.errors import MolmoAssetsError, suggest
from molmo_assets.formats.registry import FORMAT_VERSIONS
from molmo_assets.home import Home
from molmo_assets.recipe.settings import Export, Recipe, TrustedMasks
from molmo_assets.recipe.values import cameras_for
from molmo_assets.robots import MOVE_GROUPS
from molmo_assets.source.layout import BatchFile, Package, shard_key, split_folder
from molmo_assets.source.ledger import Ledger
from molmo_assets.stages.store import Store


@dataclass(frozen=True)
class Shard:
    """A partition: a hub shard, or a bucket of a folder's houses."""

    config: str
    split: str
    id: int
    content: str
    """The shard's hash; empty if the repo lacks the file."""
    size: int
    manifest: str
    """Names the stored copy of the manifest that lists it."""
    rows: str
    """The fingerprint of its manifest rows, in the parts that the recipe chose."""
    packages: int
    bytes: int

    @property
    def key(self) -> str:
        return shard_key(self.config, self.split, self.id)


@dataclass(frozen=True)
class Job:
    home: Home
    recipe: Recipe
    store: Store
    commit: str | None
    listed: tuple[Shard, ...]
    """All that the recipe's `source` covers: see `shards`."""
    commercial: str | None = None
    """Names the stored copy of the list of commercial episodes."""
    out: Path | None = None
    """For `convert`: where the one export goes, in place of the home."""
    trusted_masks: TrustedMasks = "shipped"

    @classmethod
    def find(cls, home: Home, recipe: Recipe) -> "Job | None":
        """None if the recipe has had no snapshot since its `source` was last changed."""
        snapshot = read_document(home.recipe_state(recipe.name) / "snapshot.json")
        if not snapshot or snapshot["source"] != _source_of(recipe):
            return None
        store = Store.load(home, snapshot["store"])
        shards = tuple(Shard(**fields) for fields in snapshot["shards"])
        return cls(home, recipe, store, snapshot["commit"], shards, snapshot["commercial"]) if store else None

    @classmethod
    def load(cls, home: Home, recipe: Recipe) -> "Job":
        if job := cls.find(home, recipe):
            return job
        raise MolmoAssetsError(
            f"{recipe.label} has no snapshot of its present source. Materialize {recipe.name}/hub_snapshot first."
        )

    def save(self) -> None:
        fields = {
            "source": _source_of(self.recipe),
            "store": self.store.id,
            "commit": self.commit,
            "shards": self.listed,
            "commercial": self.commercial,
        }
        write_document(self.state / "snapshot.json", fields)

    @cached_property
    def state(self) -> Path:
        return self.home.recipe_state(self.recipe.name)

    @property
    def is_folder(self) -> bool:
        return self.recipe.source.folder is not None

    @cached_property
    def selection_wanted(self) -> str:
        """The fingerprint of all that can change which episodes fill `select.episodes`."""
        shards = [(shard.key, shard.content, shard.rows) for shard in self.listed]
        settings = self.recipe.select.changed(), self.validation_settings, self.commercial, self.store.id
        return fingerprint(*settings, shards, *self.robot_name, *["depth"] * self.recipe.exports_depth)

    @property
    def robot_name(self) -> list[str]:
        """`source.robot` as an ingredient of fingerprints, to which it adds nothing while it is unset."""
        return [self.recipe.source.robot] if self.recipe.source.robot else []

    @cached_property
    def picks(self) -> dict[str, dict[str, Any]] | None:
        """By shard, what the `selection` asset took; None if that is out of date, or the recipe has no quota."""
        stored = read_document(self.state / "picks.json") if self.recipe.select.episodes else None
        return stored["shards"] if stored and stored["fingerprint"] == self.selection_wanted else None

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        """The partitions. With a quota, they are the shards that it draws on."""
        if self.recipe.select.episodes is None:
            return self.listed
        return tuple(shard for shard in self.listed if shard.key in (self.picks or ()))

    def shard(self, key: str) -> Shard:
        by_key = {shard.key: shard for shard in self.shards}
        if self.recipe.select.episodes and self.picks is None:
            raise MolmoAssetsError(f"{self.recipe.name}/selection is missing or out of date. Materialize it first.")
        if key not in by_key:
            raise MolmoAssetsError(f"{self.recipe.label} has no shard {key} now. {suggest(key, list(by_key)[:50])}")
        return by_key[key]

    def manifest_file(self, shard: Shard) -> Path:
        return manifest_file(self.home, shard.manifest)

    @property
    def prepares_trainer(self) -> bool:
        """The MolmoBot trainer reads raw h5 files, so without them there is nothing to make ready for it."""
        return self.recipe.keep_raw and self.recipe.source.format == "molmobot"

    def ledger(self, shard: Shard, *, strict: bool = False) -> Ledger:
        return replace(self.store.ledger(shard.key, shard.content), is_strict=strict)

    def lock(self, shard_key: str) -> FileLock:
        """Recipes that share a shard take turns on it."""
        return self.home.lock(f"{self.store.id}/{shard_key}")

    def scouted_file(self, shard: Shard) -> Path:
        """Every recipe shares it."""
        return self.store.state / "scouted" / shard.key / f"{shard.content[:24]}.parquet"

    def disorder_mark(self, shard: Shard) -> Path:
        """Exists once a package of the shard is known to have h5 files behind its videos."""
        return self.scouted_file(shard).with_suffix(".disordered")

    def heads(self) -> Path:
        """Where the scouted bytes of packages wait for their download."""
        return self.state / "heads"

    def export_folder(self, export: Export, split: str) -> Path:
        if self.out:
            return self.out / split if len(self.recipe.source.splits) > 1 else self.out
        return self.home.export(self.recipe.name, export.name) / split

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
    def validation_settings(self) -> str:
        """The fingerprint of all that can change a verdict."""
        recipe = self.recipe
        settings = recipe.validation.changed(leave_out=("max_invalid", "visibility"))
        cameras = {robot: sorted(names) for robot, names in (recipe.cameras or {}).items()}
        # Decoders give the same pictures, but not all of them can see damage.
        decoder = recipe.compute.decoder.replace("auto", "pyav") if recipe.validation.video != "structure" else None
        return fingerprint(settings, sorted(recipe.validation.visibility), cameras, decoder, self.trusted_masks)

    @cached_property
    def export_settings(self) -> dict[str, str]:
        """By export, the fingerprint of all that can change its files."""
        # The order of the recipe's cameras changes no verdict, but it numbers an export's views.
        return {
            each.name: fingerprint(
                FORMAT_VERSIONS[each.format],
                each.changed(leave_out=("name", "to")),
                self.recipe.cameras,
                *self.robot_name,
            )
            for each in self.recipe.exports
        }

    @cached_property
    def owns_raw(self) -> bool:
        """Whether this recipe's masks, index and stats go into `raw/`. A user's own folder is never written to."""
        is_for_all = not self.is_folder and not self.recipe.select.is_used
        return is_for_all and self.store.owner() in (None, self.validation_settings)

    @property
    def trainer_folder(self) -> Path:
        return self.store.raw if self.owns_raw else self.home.trainer(self.recipe.name)

    def trainer_file(self, file: BatchFile) -> Path:
        return self.trainer_folder / split_folder(file.config, file.part, file.split) / file.house / file.path.name


Wanted = Mapping[Shard, Sequence[Package]]
"""Some packages of some shards."""


def _source_of(recipe: Recipe) -> str:
    return fingerprint(recipe.source.identity(), recipe.select.commercial_only)


def manifest_file(home: Home, name: str) -> Path:
    return home.state / "manifests" / f"{name}.parquet"
