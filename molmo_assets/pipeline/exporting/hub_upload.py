"""Publishes one split of an export as a repo on the hub.

A small upload is one commit. A large one is several: the first withdraws export.json and adds a journal of the names
that are ours, and the last brings the listings. The version tag moves after that, so its readers never see a mixture.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from requests.utils import get_environ_proxies

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.core.keys import EXPORT_FILE, REPO_ID
from molmo_assets.core.progress import Progress
from molmo_assets.formats.card import CARD_FILE, is_users_readme
from molmo_assets.io.hub.client import find_token, usual_endpoint, why_kept_offline
from molmo_assets.io.hub.proxies import proxy_for
from molmo_assets.io.storage import Location
from molmo_assets.pipeline.exporting.mirror import (
    JOURNAL,
    REMEDY,
    Mirror,
    earlier_files,
    holds_a_complete_export,
    is_metadata,
    journal_file,
)

FILES_IN_A_COMMIT = 250
_LOG_IN = "Set HF_TOKEN to a token that may write there, or run `hf auth login`."


def repo_named_by(destination: str) -> str | None:
    """None for any other place, such as a folder within a repo."""
    found = re.fullmatch(rf"hf://datasets/(?P<repo>{REPO_ID})/?", destination)
    return found["repo"] if found else None


@dataclass
class HubRepo:
    repo: str
    private: bool
    tag: str | None = None
    recipe: str | None = None

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo}"

    def require_access(self) -> None:
        """It writes nothing."""
        if why := why_kept_offline():
            raise UsageError(f"{self}: {why} Or remove `to` for now; adding it later converts nothing again.")
        proxy_for(usual_endpoint(), get_environ_proxies(usual_endpoint()), socks_library="socksio")
        if not find_token():
            raise UsageError(f"{self}: publishing needs a token. {_LOG_IN}")
        with self._explaining():
            self._api.whoami()
            self._require_privacy(self._info())

    def holds(self, folder: Path) -> bool:
        with self._explaining(), self._mirror(folder) as mirror:
            if (info := self._info()) is None or info.private != self.private:
                return False
            present = self._tree(info.sha)
            is_whole = all(
                name in present and present[name].size == each["bytes"] for name, each in mirror.files.items()
            )
            revisions = filter(None, [info.sha, self.tag])
            return is_whole and all(mirror.is_listed(partial(self._fetch, revision=at)) for at in revisions)

    def holds_a_complete_export(self) -> bool:
        with self._explaining():
            return holds_a_complete_export(Location.of(str(self)), self._fetch)

    def upload(self, folder: Path, progress: Progress) -> dict[str, int]:
        """It resumes: files that are committed are skipped here, and the hub skips those that it merely has."""
        if is_users_readme(folder / CARD_FILE):
            raise UsageError(
                f"{folder / CARD_FILE} is your own, but the hub's card must state the source's licence and credit. "
                "Rename it and run again, then add your text at the end of the new one."
            )
        with self._explaining(), self._mirror(folder) as mirror:
            self._require_privacy(info := self._info())
            if info is None:
                self._api.create_repo(self.repo, repo_type="dataset", private=self.private)
            present, known = self._tree("main"), self._earlier_files(mirror.owner)
            changed = [name for name in mirror.files if not _is_same(present.get(name), mirror, name)]
            for name in (name for name in changed if name in present and name not in known):
                raise UsageError(f"{self}/{name} is not from an upload of this export, and would be lost. {REMEDY}")
            sent = sum(mirror.files[name]["bytes"] for name in changed)
            progress.begin(f"upload to {self}", sent, "bytes")
            data = [name for name in changed if not is_metadata(name)]
            last = {*changed}.difference(data[: len(data) // FILES_IN_A_COMMIT * FILES_IN_A_COMMIT])
            stale = {name for name in (*known, JOURNAL) if name in present and name not in mirror.files}
            if len(data) >= FILES_IN_A_COMMIT:
                with journal_file(mirror.owner, dict.fromkeys([*known, *mirror.files]).items()) as journal:
                    self._commit("Begin an upload", {JOURNAL: journal}, present.keys() & {EXPORT_FILE})
                last, stale = last | {EXPORT_FILE}, stale | {JOURNAL}
            for end in range(FILES_IN_A_COMMIT, len(data) + 1, FILES_IN_A_COMMIT):
                batch = data[end - FILES_IN_A_COMMIT : end]
                self._commit("Add files", {name: mirror.content(name) for name in batch}, set())
                progress.advance(sum(mirror.files[name]["bytes"] for name in batch))
            if last or stale:
                self._commit("Publish the export", {name: mirror.content(name) for name in sorted(last)}, stale)
            self._move_tag()
            if info and info.private and not self.private:
                self._api.update_repo_settings(self.repo, repo_type="dataset", private=False)
            return {"files_uploaded": len(changed), "bytes_uploaded": sent}

    def withdraw(self, owner: dict[str, Any]) -> None:
        """Removes that export's files, if it has any. The repo and its history stay."""
        with self._explaining():
            ours = set[str]()
            with suppress(UsageError):  # It is someone else's.
                ours = self._earlier_files(owner)
            if ours:
                self._commit("Withdraw the export", {}, self._tree("main").keys() & {*ours, JOURNAL})
                self._move_tag()

    @cached_property
    def _api(self) -> Any:
        from huggingface_hub import HfApi
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()  # They would tear ours.
        return HfApi(endpoint=usual_endpoint(), token=find_token() or False)

    def _info(self, revision: str = "main") -> Any:
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        with suppress(RepositoryNotFoundError, RevisionNotFoundError):
            return self._api.dataset_info(self.repo, revision=revision, expand=["private", "sha"])
        return None

    def _require_privacy(self, info: Any) -> None:
        if info and self.private and not info.private:
            raise UsageError(f"{self} is public. Make it private, or give the export `private: false`.")

    def _tree(self, revision: str, *, recursive: bool = True) -> dict[str, Any]:
        entries = self._api.list_repo_tree(self.repo, repo_type="dataset", revision=revision, recursive=recursive)
        return {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}

    def _mirror(self, folder: Path) -> AbstractContextManager[Mirror]:
        return Mirror.of(folder, Location.of(str(self)), self.recipe)

    def _fetch(self, file: Location, cache: Path, revision: str = "main") -> Path | None:
        if self._info(revision) is None or file.name not in self._tree(revision, recursive=False):
            return None
        place = {"repo_type": "dataset", "revision": revision, "cache_dir": cache}
        return Path(self._api.hf_hub_download(self.repo, file.name, **place))

    def _earlier_files(self, owner: dict[str, Any]) -> set[str]:
        return set(earlier_files(Location.of(str(self)), owner, self._fetch))

    def _commit(self, message: str, added: dict[str, bytes | Path], removed: set[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        operations = [
            *(CommitOperationAdd(name, content) for name, content in added.items()),
            *(CommitOperationDelete(name) for name in sorted(removed)),
        ]
        self._api.create_commit(self.repo, operations, commit_message=message, repo_type="dataset")

    def _move_tag(self) -> None:
        """A tag for another version would lead its readers to the old files."""
        tags = {tag.name for tag in self._api.list_repo_refs(self.repo, repo_type="dataset").tags}
        for tag in sorted(tags & {"v2.1", "v3.0"}):
            self._api.delete_tag(self.repo, tag=tag, repo_type="dataset")
        if self.tag:
            self._api.create_tag(self.repo, tag=self.tag, repo_type="dataset")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MolmoAssetsError:
            raise
        except Exception as error:  # Which HTTP library raises depends on the version of huggingface_hub.
            cause: BaseException = error.__cause__ or error
            status = getattr(getattr(cause, "response", getattr(error, "response", None)), "status_code", None)
            if status in (401, 403):
                raise UsageError(f"{self}: the hub refuses ({status}). {_LOG_IN}") from None
            # The first sentence alone: what follows may hold a signed link.
            what = f"the hub answers {status}" if status else f"{type(cause).__name__}: {str(cause).split('http')[0]}"
            raise MolmoAssetsError(f"{self}: {what[:200]}. Run the recipe again, which resumes the upload.") from None


def _is_same(entry: Any, mirror: Mirror, name: str) -> bool:
    if entry is None or entry.size != mirror.files[name]["bytes"]:
        return False
    if entry.lfs:
        return bool(entry.lfs.sha256 == mirror.files[name]["sha256"])
    content = mirror.content(name)
    stored = content if isinstance(content, bytes) else content.read_bytes()
    return bool(entry.blob_id == hashlib.sha1(b"blob %d\0%b" % (len(stored), stored)).hexdigest())
