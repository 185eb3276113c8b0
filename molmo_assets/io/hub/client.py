"""A data set repo on the hub: its commit, its file list and links to its files.

Every request goes through `Hub.request`, so that all share one budget, one time limit and one rule
for the token. `huggingface_hub` sets no time limit on file lists, so it only finds the token.
"""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urljoin, urlsplit

import requests

from molmo_assets import __version__
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError
from molmo_assets.core.keys import REPO_ID
from molmo_assets.io.hub.retries import RequestBudget, RetryPolicy, SharedBudget, Transient, requested_wait_s

TOKEN_VARIABLE = "HF_TOKEN"
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 5

_Bucket = Literal["api", "resolve"]
# Requests in five minutes that the hub allows without a token, and to a free account.
_ALLOWED = {("api", False): 500, ("resolve", False): 3000, ("api", True): 1000, ("resolve", True): 5000}
_LOG_IN = f"Set {TOKEN_VARIABLE} or run `hf auth login`"


@dataclass(frozen=True)
class HubFile:
    path: str
    size: int
    content: str
    """The hub's hash of the file: SHA-256 for a large one, else git's."""


def find_token(variable: str = TOKEN_VARIABLE) -> str | None:
    from huggingface_hub import get_token

    token = os.environ.get(variable, "").strip() or get_token()
    if token and not (token.isascii() and token.isprintable()):
        raise FatalError(f"The hub token has characters that no token has. {_LOG_IN} again.")
    return token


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
    _threads: threading.local = field(default_factory=threading.local, repr=False)
    _has_answered: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(REPO_ID, self.repo):
            raise UsageError(f"'{self.repo}' is not a repo id. Write owner/name, as in allenai/molmobot-data.")

    def commit(self, revision: str) -> str:
        url = f"{self.endpoint}/api/datasets/{self.repo}/revision/{quote(revision, safe='')}"
        answer, _ = self._api(url, f"{self.repo} at {revision}")
        if not isinstance(answer, dict) or not isinstance(answer.get("sha"), str):
            raise self._not_a_hub()
        return str(answer["sha"])

    def files(self, commit: str) -> Iterator[HubFile]:
        url: str | None = f"{self.endpoint}/api/datasets/{self.repo}/tree/{commit}?recursive=true"
        while url:
            page, url = self._api(url, f"the file list of {self.repo}")
            try:
                files = [
                    HubFile(entry["path"], entry["size"], (entry.get("lfs") or entry)["oid"])
                    for entry in page
                    if entry["type"] == "file"
                ]
            except (KeyError, TypeError):
                raise self._not_a_hub() from None
            yield from files

    def link(self, commit: str, path: str) -> str:
        """Where the file's bytes are, for about an hour. A link may be signed: never show it."""

        def resolve() -> str:
            url = f"{self.endpoint}/datasets/{self.repo}/resolve/{commit}/{quote(path)}"
            # No Range header: a link that was resolved with one serves only that range.
            response = self._ask("HEAD", url, "resolve", f"{self.repo}/{path}")
            return _location(response) if response.status_code in REDIRECTS else response.url

        return self.retry_policy.keep_trying(resolve, f"{self.repo}/{path}")

    def is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, bucket: _Bucket = "resolve"
    ) -> requests.Response:
        """One request, with its body still unread. The token goes to the hub's own host alone."""
        if not hasattr(self._threads, "session"):
            self._threads.session = requests.Session()
        session: requests.Session = self._threads.session
        budget = _budget(self.endpoint, bucket, self.token is not None, self.budgets) if self.is_hub(url) else None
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
        try:
            response = session.send(prepared, allow_redirects=False, timeout=self.retry_policy.stall_s, **settings)
        except requests.RequestException as error:
            raise self._explain_silence(url, error) from None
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
            if not self.is_hub(url) and f"/{self.repo}/resolve/" not in urlsplit(url).path and bucket == "resolve":
                return response
        raise MolmoAssetsError(f"{what}: the hub redirects without end. Check HF_ENDPOINT and any proxy.")

    def _api(self, url: str, what: str) -> tuple[Any, str | None]:
        response = self.retry_policy.keep_trying(lambda: self._ask("GET", url, "api", what), what)
        try:
            following = response.links.get("next", {}).get("url")
            return response.json(), urljoin(url, following) if following else None
        except ValueError:
            raise self._not_a_hub() from None

    def _explain_silence(self, url: str, error: requests.RequestException) -> Exception:
        # The exception's own text is left out, because it quotes the signed link.
        host = urlsplit(url).netloc.rpartition("@")[2]
        if isinstance(error, requests.exceptions.InvalidSchema):
            return self._not_a_hub()
        if isinstance(error, requests.exceptions.SSLError) and not self._has_answered:
            return FatalError(f"{host}: its certificate is not trusted. Behind a proxy, set REQUESTS_CA_BUNDLE.")
        never_connected = isinstance(error, requests.ConnectTimeout) or "Max retries exceeded" in str(error)
        if never_connected and not self._has_answered:
            return FatalError(f"{host} cannot be reached. Check the network, any proxy, and HF_ENDPOINT.")
        if never_connected:
            return Transient(f"{host} cannot be reached (check the network)", stops_run=True)
        return Transient(f"{host} did not answer")

    def _not_a_hub(self) -> FatalError:
        return FatalError(f"{self.endpoint} does not answer as a hub does. Check HF_ENDPOINT and any proxy.")


def _location(response: requests.Response) -> str:
    location = response.headers.get("Location", "")
    return location if urlsplit(location).scheme else urljoin(response.url, location)
