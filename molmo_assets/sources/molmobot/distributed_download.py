"""Downloads a shard on an executor's workers.

Only this process asks the hub for anything. Workers get the shard's signed link, so the token stays
here, and the cluster's size makes no difference to the number of requests.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.core.progress import Progress
from molmo_assets.io.hub.client import Link
from molmo_assets.io.hub.ranges import LinkedFile, LinkRefused, SignedLink
from molmo_assets.io.hub.retries import Transient
from molmo_assets.sources.molmobot.download import MAX_SPAN_BYTES, MIN_SPAN_BYTES, ShardDownload, download, merge_ranges
from molmo_assets.sources.molmobot.layout import is_episode_data
from molmo_assets.sources.packages import Package

_TASKS_PER_SHARD = 32
_CONNECTIONS_PER_TASK = 2
_LEFT_BEHIND: Any = None
"""Stands for the remote file, which holds the token, while a download travels."""


@dataclass(frozen=True)
class _Share:
    fetch: ShardDownload
    link: SignedLink


@dataclass(frozen=True)
class _Report:
    fetched: list[Package]
    errors: list[str]
    bytes_read: int
    is_refused: bool


def download_on(executor: Executor, fetch: ShardDownload, progress: Progress) -> None:
    """Has the same effect as `download([fetch], progress)`."""
    if not fetch.packages:
        return
    try:
        _download_in_rounds(executor, fetch, progress)
    except FatalError:
        raise
    except MolmoAssetsError as error:
        fetch.errors.append(str(error))
    finally:
        clashing = _forget_clashes(fetch)
    if clashing:
        download([replace(fetch, packages=clashing)], progress)


def _download_in_rounds(executor: Executor, fetch: ShardDownload, progress: Progress) -> None:
    """Each round has one link. The next takes up what was left when that expired."""
    remote, due, failures = fetch.remote, list(fetch.packages), 0
    while due:
        if remote.local_copy():
            return download([replace(fetch, packages=due)], progress)
        if not remote.link().is_signed:
            progress.say(f"{remote.file.path} has no signed link, so this machine downloads it by itself.")
            return download([replace(fetch, packages=due)], progress)
        left = _round(executor, fetch, due, progress)
        failures, due = 1 if len(left) < len(due) else failures + 1, left
        if due:
            fault = Transient("the download link is refused on the workers, though it was renewed")
            remote.hub.retry_policy.wait_or_give_up(failures, fault, remote.file.path)


def _round(executor: Executor, fetch: ShardDownload, due: Sequence[Package], progress: Progress) -> list[Package]:
    remote, link = fetch.remote, SignedLink.of(fetch.remote)
    share_bytes = sum(package.size for package in due) // _TASKS_PER_SHARD
    spans = merge_ranges(due, min(max(share_bytes, MIN_SPAN_BYTES), MAX_SPAN_BYTES))
    shares = (_Share(replace(fetch, remote=_LEFT_BEHIND, packages=span, fetched=[], errors=[]), link) for span in spans)
    left = []
    for span, report in zip(spans, executor.map(_fetch_share, shares), strict=True):
        if isinstance(report, TaskFailure):
            fetch.errors.append(f"{span[0].name}: the workers that fetched it were lost ({report.cause}). Run again.")
            continue
        fetch.fetched += report.fetched
        remote.bytes_read += report.bytes_read
        progress.advance(report.bytes_read)
        if report.is_refused:
            remote.forget(Link(link.url, is_signed=True))
            left += [package for package in span if package not in report.fetched]
        else:
            fetch.errors += [error for error in report.errors if error not in fetch.errors]
    return left


def _fetch_share(share: _Share) -> _Report:
    fetch, is_refused = replace(share.fetch, remote=LinkedFile(share.link)), False
    try:
        download([fetch], Progress(), _CONNECTIONS_PER_TASK)
    except LinkRefused:
        is_refused = True
    return _Report(fetch.fetched, fetch.errors, fetch.remote.bytes_read, is_refused)


def _forget_clashes(fetch: ShardDownload) -> list[Package]:
    """Packages that hold the same file, which their workers could not know. One `download` of them all can."""
    holders: dict[PurePosixPath, list[Package]] = defaultdict(list)
    for package in fetch.packages:
        for path in map(PurePosixPath, fetch.download_log.contents(package) or ()):
            if is_episode_data(path.name):
                holders[package.folder / path].append(package)
    clashing = list(dict.fromkeys(package for some in holders.values() if len(some) > 1 for package in some))
    for package in clashing:
        fetch.download_log.receipt(package).unlink()
    fetch.fetched[:] = [package for package in fetch.fetched if package not in clashing]
    return clashing
