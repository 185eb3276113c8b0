"""A data set repo on the hub: its commit, its file list and links to its files.

Every request goes through `Hub.request`, so that all share one budget, one time limit and one rule
for the token. `huggingface_hub` sets no time limit on file lists, so it only finds the token.
"""

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urljoin, urlsplit

import requests

from molmo_assets import __version__
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError
from molmo_assets.core.keys import REPO_ID
from molmo_assets.io.hub.files import HubFile as HubFile
from molmo_assets.io.hub.local_copies import LocalCopies
from molmo_assets.io.hub.proxies import advice_on, proxy_for
from molmo_assets.io.hub.retries import GaveUp, RequestBudget, RetryPolicy, SharedBudget, Transient, requested_wait_s

TOKEN_VARIABLE = "HF_TOKEN"
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 5
_CONNECT_S = 10
_FILES_SHOWN = 5

_Bucket = Literal["api", "resolve"]
# Requests in five minutes that the hub allows without a token, and to a free account.
_ALLOWED = {("api", False): 500, ("resolve", False): 3000, ("api", True): 1000, ("resolve", True): 5000}
_LOG_IN = f"Set {TOKEN_VARIABLE} or run `hf auth login`"


class OutOfReach(FatalError):
    """The hub cannot be asked, or may not be. What is on disk can still be used."""


class _Silence(Transient):
    """A request got no answer in time."""


@dataclass(frozen=True)
class Link:
    url: str = field(repr=False)
    is_signed: bool
    """Then it needs no token, and gets none, even on the hub's own host."""


def find_token(variable: str = TOKEN_VARIABLE) -> str | None:
    from huggingface_hub import get_token

    token = os.environ.get(variable, "").strip() or get_token()
    if token and not (token.isascii() and token.isprintable()):
        raise FatalError(f"The hub token has characters that no token has. {_LOG_IN} again.")
    return token


def why_kept_offline() -> str | None:
    is_set = os.environ.get("HF_HUB_OFFLINE", "").strip().upper() in ("1", "ON", "YES", "TRUE")
    return "HF_HUB_OFFLINE is set, so the hub is not asked. Unset it to use the hub." if is_set else None


def usual_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@cache
def _budget(endpoint: str, bucket: _Bucket, has_token: bool, folder: Path | None) -> RequestBudget | SharedBudget:
    allowed = _ALLOWED[bucket, has_token]
    if folder is None:
        return RequestBudget(allowed)
    return SharedBudget(folder / f"{bucket}-{fingerprint(endpoint, has_token)}.json", allowed)


@dataclass
class Hub:
    repo: str
    endpoint: str = field(default_factory=usual_endpoint)
    token: str | None = field(default_factory=find_token, repr=False)
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)
    budgets: Path | None = None
    """A folder in which processes count their requests together. Without it, each counts its own."""
    why_offline: str | None = field(default_factory=why_kept_offline, kw_only=True)
    """A sentence with the cause, and one with the remedy. While it is set, no request is made."""
    local: LocalCopies = field(init=False, repr=False)
    _threads: threading.local = field(default_factory=threading.local, repr=False)
    _has_answered: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(REPO_ID, self.repo):
            raise UsageError(f"'{self.repo}' is not a repo id. Write owner/name, as in allenai/molmobot-data.")
        self.local = LocalCopies(self.repo)

    def look_in(self, local_dir: Path | None, checksums: Path) -> None:
        """For files that `hf download` has put there."""
        if (local := LocalCopies(self.repo, local_dir, checksums)) != self.local:
            self.local = local

    def commit(self, revision: str, last_known: str | None = None) -> str:
        """If the hub is out of reach, it is the last known one, or that of `hf download`; see `offline_remark`."""
        url = f"{self.endpoint}/api/datasets/{self.repo}/revision/{quote(revision, safe='')}"
        on_disk = cache(lambda: last_known or self.local.commit(revision))

        def ask() -> requests.Response:
            try:
                return self._ask("GET", url, "api", what)
            except _Silence as fault:
                raise OutOfReach(f"{fault}. Check the network and any proxy.") if on_disk() else fault from None

        try:
            answer = self._json(self.retry_policy.keep_trying(ask, what := f"{self.repo} at {revision}"))
        except (OutOfReach, GaveUp) as error:
            if not (commit := on_disk()):
                raise type(error)(f"{error} {self._how_to_do_without(revision)}") from None
            self.why_offline = str(error)
            return commit
        if not isinstance(answer, dict) or not isinstance(answer.get("sha"), str):
            raise self._not_a_hub()
        return str(answer["sha"])

    def offline_remark(self, commit: str) -> str | None:
        """For the user, who must learn that `commit` may not be the newest."""
        if self.why_offline is None:
            return None
        cause = self.why_offline.partition(". ")[0]
        return f"{cause}. {self.repo} is taken as it was at {commit[:10]}, from what is on disk."

    def files(self, commit: str) -> Iterator[HubFile]:
        """Offline, and with no stored list of them, only those that are on disk."""
        if self.why_offline:
            if not (on_disk := self.local.tree(commit) or self.local.held(commit)):
                raise OutOfReach(f"{self.why_offline} {self._how_to_do_without(commit)}")
            yield from on_disk
            return
        first, what = f"{self.endpoint}/api/datasets/{self.repo}/tree/{commit}", f"the file list of {self.repo}"
        query = "recursive=true"
        while query:
            response = self.retry_policy.keep_trying(partial(self._ask, "GET", f"{first}?{query}", "api", what), what)
            # Only its query is taken, since a mirror may pass on a link that leads to the public hub.
            page, query = self._json(response), urlsplit(response.links.get("next", {}).get("url", "")).query
            try:
                files = [
                    HubFile(entry["path"], entry["size"], (entry.get("lfs") or entry)["oid"])
                    for entry in page
                    if entry["type"] == "file"
                ]
            except (KeyError, TypeError):
                raise self._not_a_hub() from None
            yield from files

    def link(self, commit: str, path: str) -> Link:
        """Where the file's bytes are, for about an hour."""
        what = f"{self.repo}/{path}"

        def follow(url: str) -> Link:
            response = self._ask("HEAD", url, "resolve", what)
            is_redirect = response.status_code in REDIRECTS
            return Link(_location(response), True) if is_redirect else Link(response.url, not self.is_hub(response.url))

        def resolve() -> Link:
            # No Range header: a link that was resolved with one serves only that range.
            link = follow(f"{self.endpoint}/datasets/{self.repo}/resolve/{commit}/{quote(path)}")
            if link.is_signed and self.is_hub(link.url):
                # Only trying tells a signed link from a mirror's own store. Some signatures refuse any HEAD.
                with self.request("HEAD", link.url, is_signed=True) as response, suppress(MolmoAssetsError):
                    return link if response.status_code == 200 else follow(link.url)
            return link

        try:
            return self.retry_policy.keep_trying(resolve, what)
        except OutOfReach as error:
            raise OutOfReach(self.explain_absence(commit, [path], str(error))) from None

    def explain_absence(self, commit: str, paths: Sequence[str], why_offline: str | None = None) -> str:
        """For files that are needed, and that neither the disk nor the hub can give."""
        shown, more = paths[:_FILES_SHOWN], max(0, len(paths) - _FILES_SHOWN)
        lacks = f"{len(paths):,} files of {self.repo} are" if len(paths) > 1 else f"{self.repo}/{paths[0]} is"
        which = f"the first {len(shown)}" if more else "them" if len(paths) > 1 else "it"
        return (
            f"{lacks} not on this machine. {why_offline or self.why_offline} Or ask for less, or have another "
            f"machine fetch {which}:\n{self.local.command(commit, shown)}"
        )

    def is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        bucket: _Bucket = "resolve",
        *,
        is_signed: bool = False,
    ) -> requests.Response:
        """One request, with its body still unread. The token goes to the hub's own host alone."""
        if self.why_offline:
            raise OutOfReach(self.why_offline)
        if not hasattr(self._threads, "session"):
            self._threads.session = requests.Session()
        session: requests.Session = self._threads.session
        is_counted = self.is_hub(url) and not is_signed
        budget = _budget(self.endpoint, bucket, self.token is not None, self.budgets) if is_counted else None
        sent = {"User-Agent": f"molmo-assets/{__version__}", **(headers or {})}
        try:
            prepared = session.prepare_request(requests.Request(method, url, headers=sent))
        except requests.RequestException:
            raise self._not_a_hub() from None
        prepared.url = url  # A signature covers the link as it was given, so undo any re-quoting.
        if budget:
            budget.spend()
            if self.token:
                prepared.headers["Authorization"] = f"Bearer {self.token}"
        settings = session.merge_environment_settings(url, {}, True, None, None)
        proxy, stall_s = proxy_for(url, settings["proxies"]), self.retry_policy.stall_s
        try:
            response = session.send(
                prepared, allow_redirects=False, timeout=(min(stall_s, _CONNECT_S), stall_s), **settings
            )
        except requests.RequestException as error:
            raise self._explain_silence(url, proxy, error) from None
        self._has_answered = True
        if budget and (wait_s := requested_wait_s(response.headers)) and wait_s <= self.retry_policy.longest_wait_s:
            budget.pause(wait_s)
        return response

    def refusal(self, response: requests.Response, what: str) -> Exception:
        """What an unwelcome status means, and what to do about it."""
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if status == 429:
            cause = f"the hub's rate limit is used up ({_LOG_IN} for a higher one)"
            return Transient(cause, wait_s=requested_wait_s(response.headers), stops_run=True)
        if status >= 500 or status in (408, 416):
            return Transient(f"the server answered {status}")
        if status == 402:
            return FatalError(f"{what}: the hub's download allowance is used up (402). Wait, or raise your plan.")
        if code == "GatedRepo":
            page = f"{self.endpoint}/datasets/{self.repo}"
            return FatalError(f"{self.repo} is gated. Accept its terms at {page}. {_LOG_IN} for that account.")
        if code == "RevisionNotFound":
            return UsageError(f"{what}: the repo has no such revision. Name a branch, a tag or a commit.")
        if code == "EntryNotFound":
            return MolmoAssetsError(f"{what} is not on the hub at this commit. Run again for a new snapshot.")
        if code == "RepoNotFound" or status == 404:
            return FatalError(
                f"{what} was not found at {self.endpoint}. Check the repo's name. If it is private: {_LOG_IN}."
            )
        if status in (401, 403):
            return FatalError(
                f"{what}: the hub refused access ({status}). Check the repo's name, and that your token is "
                f"valid and may read it. {_LOG_IN}."
            )
        return MolmoAssetsError(f"{what}: the server answered {status}. Check HF_ENDPOINT and any proxy.")

    def _ask(self, method: str, url: str, bucket: _Bucket, what: str) -> requests.Response:
        """Follows redirects, as for a renamed repo or from a mirror, and stops at a download link."""
        for _ in range(MAX_REDIRECTS):
            with self.request(method, url, bucket=bucket) as response:
                try:
                    response.content  # noqa: B018 (reads the body, so that the connection is kept)
                except requests.RequestException:
                    raise Transient("the connection broke") from None
            if response.status_code == 200:
                return response
            if response.status_code not in REDIRECTS:
                raise self.refusal(response, what)
            url = _location(response)
            route = r"/resolve(-cache)?/" if self.is_hub(url) else re.escape(f"/{self.repo}/resolve/")
            if bucket == "resolve" and not re.search(route, urlsplit(url).path):
                return response
        raise MolmoAssetsError(f"{what}: the hub redirects without end. Check HF_ENDPOINT and any proxy.")

    def _json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise self._not_a_hub() from None

    def _how_to_do_without(self, revision: str) -> str:
        if self.local.local_dir and self.local.commit(revision) is None:
            held = self.local.commit("main")
            remedy = f"It holds {held}: give that as `revision`" if held else "Keep its .cache folder when you copy it"
            return f"{self.local.local_dir} has no record of {self.repo} at {revision}. {remedy}."
        return "To work without the hub, first fetch the repo, or a part of it, with `hf download`."

    def _explain_silence(self, url: str, proxy: str | None, error: requests.RequestException) -> Exception:
        # The exception's own text is left out, because it quotes the signed link.
        host = urlsplit(url).netloc.rpartition("@")[2]
        if isinstance(error, requests.exceptions.InvalidSchema):
            return self._not_a_hub()
        if isinstance(error, requests.exceptions.SSLError) and not self._has_answered:
            return FatalError(f"{host}: its certificate is not trusted. Behind a proxy, set REQUESTS_CA_BUNDLE.")
        never_connected = isinstance(error, requests.ConnectTimeout) or "Max retries exceeded" in str(error)
        cause = f"{host} cannot be reached{f' through the proxy {proxy}' if proxy else ''}"
        if never_connected and not self._has_answered:
            advice = advice_on(proxy, error) if proxy else "Check the network, any proxy, and HF_ENDPOINT"
            return OutOfReach(f"{cause}. {advice}.")
        if never_connected:
            return Transient(f"{cause} (check the network)", stops_run=True)
        return (_Silence if isinstance(error, requests.Timeout) else Transient)(f"{host} did not answer")

    def _not_a_hub(self) -> FatalError:
        return FatalError(f"{self.endpoint} does not answer as a hub does. Check HF_ENDPOINT and any proxy.")


def _location(response: requests.Response) -> str:
    location = response.headers.get("Location", "")
    return location if urlsplit(location).scheme else urljoin(response.url, location)
