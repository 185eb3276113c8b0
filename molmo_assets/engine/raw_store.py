"""Keeps the sources of a home apart: each has its own raw folder, download receipts and verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from molmo_assets.core.digests import fingerprint
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home
from molmo_assets.sources.download_log import DownloadLog, download_log_of

_OUTGROWN = 4
_FIRST_FORMAT = "molmobot"


@dataclass(frozen=True)
class RawStore:
    home: Home
    id: str
    origin: str
    """A repo's id, or a folder's path."""
    revision: str | None
    """The revision that made the store, and alone may replace what is in it. None for a folder."""
    location: str
    """Where the houses are: relative to the home, or the source folder itself."""
    buckets: dict[str, int]
    """For a folder: into how many partitions each `config/split` is cut."""
    format: str = _FIRST_FORMAT
    """For a repo: the source's, which tells what its packages hold."""

    @property
    def raw(self) -> Path:
        return self.home.root / self.location

    @cached_property
    def state(self) -> Path:
        return self.home.state / "sources" / self.id

    @classmethod
    def load(cls, home: Home, store_id: str) -> "RawStore | None":
        fields = read_document(home.state / "sources" / store_id / "source.json")
        return cls(home, store_id, **fields) if fields else None

    def save(self) -> None:
        fields = {name: getattr(self, name) for name in ("origin", "revision", "location", "buckets")}
        stated = {} if self.format == _FIRST_FORMAT else {"format": self.format}
        write_document(self.state / "source.json", fields | stated)

    def download_log(self, shard_key: str, content: str) -> DownloadLog:
        return download_log_of(self.format)(self.raw, self.state / "packages" / shard_key, content)

    def owner(self) -> str | None:
        """The fingerprint of the validation settings that the masks, index and stats in `raw` follow."""
        record = read_document(self.state / "owner.json")
        return record["settings"] if record else None

    def claim(self, settings: str) -> None:
        """The first settings to get here own `raw` for good."""
        with self.home.lock("sources"):
            if self.owner() is None:
                write_document(self.state / "owner.json", {"settings": settings})


def stores_of(home: Home) -> list[RawStore]:
    return [store for each in sorted((home.state / "sources").glob("*/")) if (store := RawStore.load(home, each.name))]


def store_for_repo(
    home: Home, repo: str, revision: str, contents: Mapping[str, str], *, keep: bool, format: str = _FIRST_FORMAT
) -> RawStore:
    """`contents` has each wanted shard's hash. Revisions share a store as long as their shards agree."""
    with home.lock("sources"):
        from_hub = [store for store in stores_of(home) if store.revision is not None]
        of_repo = [store for store in from_hub if (store.origin.lower(), store.format) == (repo.lower(), format)]
        for store in sorted(of_repo, key=lambda store: (store.revision != revision, store.location != "raw")):
            conflicts = (store.download_log(key, content).earlier_uploads() for key, content in contents.items())
            if store.revision == revision or not any(conflicts):
                return store
        store_id = f"{repo.replace('/', '-')}-{fingerprint(repo, revision, *{format} - {_FIRST_FORMAT})[:8]}"
        store = RawStore(home, store_id, repo, revision, f"sources/{store_id}/raw" if from_hub else "raw", {}, format)
        if keep:
            store.save()
        return store


def store_for_folder(home: Home, folder: Path, suggested_buckets: Mapping[str, int], *, keep: bool) -> RawStore:
    """Houses keep their partition, unless a split has far outgrown the buckets that it was first given."""
    store_id = f"folder-{fingerprint(str(folder))[:8]}"
    with home.lock("sources"):
        held = RawStore.load(home, store_id)
        buckets = dict(held.buckets if held else {})
        buckets |= {
            name: count for name, count in suggested_buckets.items() if count > _OUTGROWN * buckets.get(name, 0)
        }
        store = RawStore(home, store_id, str(folder), None, str(folder), buckets)
        if keep and store != held:
            store.save()
        return store
