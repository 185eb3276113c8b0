"""Where a recipe's results lie."""

from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.fingerprints import Fingerprints
from molmo_assets.engine.raw_store import RawStore
from molmo_assets.engine.shards import Shard
from molmo_assets.io.home import Home
from molmo_assets.recipe.settings import Export, Recipe


@dataclass(frozen=True)
class Paths:
    home: Home
    recipe: Recipe
    store: RawStore
    fingerprints: Fingerprints
    out: Path | None

    def manifest_file(self, shard: Shard) -> Path:
        return manifest_file(self.home, shard.manifest)

    def scouted_file(self, shard: Shard) -> Path:
        """Every recipe shares it."""
        name = (
            fingerprint(shard.content, *self.fingerprints.plugin_source)
            if self.fingerprints.plugin_source
            else shard.content
        )
        return self.store.state / "scouted" / shard.key / f"{name[:24]}.parquet"

    def column_file(self, shard: Shard, name: str) -> Path:
        """Each column has its own, so that a new or edited one costs no other work."""
        return (
            self.store.state / "columns" / shard.key / f"{shard.content[:24]}-{self.fingerprints.columns[name]}.parquet"
        )

    def column_files(self, shard: Shard) -> list[Path]:
        """Of every recipe."""
        return list((self.store.state / "columns" / shard.key).glob("*.parquet"))

    def full_scan_mark(self, shard: Shard) -> Path:
        """Exists once a package of the shard is known to have recordings behind its videos."""
        return self.scouted_file(shard).with_suffix(".disordered")

    def disproved_mark(self, shard: Shard) -> Path:
        """Exists once a download has shown findings on the shard to be wrong. They may be a saved catalog's."""
        return self.scouted_file(shard).with_suffix(".disproved")

    def prefixes(self) -> Path:
        """Where the scouted bytes of packages wait for their download."""
        return self.home.recipe_state(self.recipe.name) / "heads"

    def export_folder(self, export: Export, split: str) -> Path:
        if self.out:
            return self.out / split if len(self.recipe.source.splits) > 1 else self.out
        return self.home.export(self.recipe.name, export.name) / split


def manifest_file(home: Home, name: str) -> Path:
    return home.state / "manifests" / f"{name}.parquet"
