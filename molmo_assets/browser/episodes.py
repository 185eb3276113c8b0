"""One episode of the grid: where its files are, its picture and film, and fetching its package to look at it."""

import shutil
import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import simplejpeg

from molmo_assets.browser.index import ROW, CatalogIndex
from molmo_assets.browser.scopes import Scope
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.droid import rank_of
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.sources.manifests import MANIFEST_SCHEMA
from molmo_assets.sources.packages import Package, shard_key
from molmo_assets.sources.repos import Download, ShardAddress
from molmo_assets.viewer.finding import Found, copies_of
from molmo_assets.viewer.lineage import listed_package
from molmo_assets.viewer.mosaic import encode_film
from molmo_assets.viewer.streams import Stream

Connect = Callable[[Home, str | None], AbstractContextManager[Hub | None]]

PREVIEWS_KEPT = 20
_CARD_SIDE = 448
_FILM_FRAMES = 600
_LISTING = "episodes.json"
_fetching = threading.Lock()


def previewed_episodes(home: Home) -> set[str]:
    listings = filter(None, map(read_document, home.root.glob(f"previews/[!.]*/{_LISTING}")))
    return {episode_id for listing in listings for episode_id in listing["episodes"]}


@dataclass(frozen=True)
class Browsed:
    home: Home
    held: Found
    """As its recipes hold it."""

    @classmethod
    def find(cls, home: Home, scope: Scope, episode_id: str, row: int | None, sources: Collection[str]) -> "Browsed":
        """`row` and `sources` choose among those that have this id. A bookmark's row may be another episode's now."""
        hinted = None if row is None else scope.index.row(row)
        # Two revisions of a source are told apart by the order of their rows, so all of those are needed.
        has_revisions = len({job.store.id for job in scope.jobs}) > len({job.store.origin for job in scope.jobs})
        is_enough = hinted and hinted["episode_id"] == episode_id and not has_revisions
        rows = [hinted] if hinted and is_enough else scope.index.rows_of(episode_id)
        if not (rows := [each for each in rows if not sources or each["source"] in sources]):
            raise UsageError(f"The catalog has no episode {episode_id} now. Go back to the grid, and choose another.")
        copies = copies_of(rows, scope.jobs)
        return cls(home, next((each for each in copies if each.row[ROW] == row), copies[0]))

    @cached_property
    def found(self) -> Found:
        """With the files of its preview, if there is one."""
        if not (self._remote and self._preview.is_dir()):
            return self.held
        first, *others = self.held.jobs
        moved = replace(first, store=replace(first.store, location=str(self._preview)))
        return replace(self.held, jobs=[moved, *others])

    @property
    def bytes_to_fetch(self) -> int | None:
        """None if it is on disk, or cannot be fetched alone."""
        if not self._remote or self._preview.is_dir():
            return None
        job, shard, package = self._remote
        return package.size if job.download_log(shard).missing([package], cameras=()) and not self._stream() else None

    def fetch(self, connect: Connect, index: CatalogIndex) -> None:
        """Into a folder of its own, so that no recipe's receipts, budget or exports change."""
        if not self._remote:
            raise UsageError("No recipe of this home lists its package on the hub now. Run its recipe again.")
        job, shard, package = self._remote
        with _fetching, self.home.lock("previews"), connect(self.home, job.recipe.source.repo) as hub:
            if self._preview.is_dir() or hub is None:
                return
            partial = self._preview.with_name(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            (repo := job.source.repo).require_free_disk(partial, [package], None)
            log = replace(job.download_log(shard), root=partial, folder=partial / ".receipts")
            place = shard.config, shard.split, shard.id, shard.size, shard.content, job.paths.manifest_file(shard)
            remote = repo.open(ShardAddress(hub, job.commit or "", *place, partial / ".cache", 0))
            repo.download([task := Download(remote, log, [package])], Progress(), None)
            if task.errors:
                raise MolmoAssetsError(task.errors[0])
            newest_first = sorted(partial.parent.glob("[!.]*/"), key=lambda each: -each.stat().st_mtime)
            for old in newest_first[PREVIEWS_KEPT - 1 :]:
                shutil.rmtree(old)
            shutil.rmtree(partial / ".cache", ignore_errors=True)
            same = [(f"is.{name}", self.held.row[name]) for name in ("source", "config", "split", "package")]
            own = index.clauses([*same, ("in.part", f"{package.part}..{package.part + 1}")])
            write_document(partial / _LISTING, {"episodes": index.ids(index.mask(own))})
            partial.rename(self._preview)

    def picture(self) -> bytes | None:
        """The first frame, which costs one decode."""
        stream = self._stream()
        first = stream and next((each for each in stream.pictures() if each is not None), None)
        return None if first is None else bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(first), 82))

    def film(self) -> bytes | None:
        if not (stream := self._stream()):
            return None
        blank, steps = np.zeros((stream.height, stream.width, 3), np.uint8), min(stream.frames, _FILM_FRAMES)
        frames = (blank if each is None else np.ascontiguousarray(each) for each in islice(stream.pictures(), steps))
        return encode_film(frames, (stream.width, stream.height), steps)

    def _stream(self) -> Stream | None:
        """Of a camera that sees the whole scene, if it has one that can be opened."""
        jobs = self.found.jobs
        episode = jobs[0].source.salvage(self.held.row)[0] if jobs else None
        for camera in sorted(episode.cameras.values(), key=lambda each: rank_of(each.name)) if episode else ():
            with suppress(BadEpisode):
                return Stream.open(camera.clip(), is_depth=False, longest_side=_CARD_SIDE)
        return None

    @cached_property
    def _remote(self) -> tuple[Job, Shard, Package] | None:
        row, job = self.held.row, next(iter(self.held.jobs), None)
        if not (job and job.recipe.source.repo and (listed := listed_package(job, row))):
            return None
        package = Package(row["config"], row["split"], *(listed[name] for name in MANIFEST_SCHEMA.names))
        return next(
            (
                (job, each, package)
                for each in job.listed
                if each.key == shard_key(row["config"], row["split"], package.shard_id)
            ),
            None,
        )

    @property
    def _preview(self) -> Path:
        assert self._remote
        _, shard, package = self._remote
        return self.home.root / "previews" / fingerprint(shard.key, shard.content, package.name)[:16]
