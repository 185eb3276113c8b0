"""Which faults of a store may pass, and how to tell users of the others.

A store's own sentences can quote a key, so of S3's answers only the code is shown.
"""

import re

from molmo_assets.core.errors import FatalError, MolmoAssetsError, explain_os_error

_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "CredentialRetrievalError"}
# By name, since botocore and aiohttp are extras.
_NETWORK = {"ConnectionError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError", "TimeoutError"}
_GARBLED = {"IncompleteRead", "IncompleteReadError", "ResponseParserError"}
_PASSING_CODES = {"RequestTimeout", "InternalError", "SlowDown", "BadDigest", "XAmzContentSHA256Mismatch"}


class Missing(MolmoAssetsError):
    """There is no such file."""


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's code for it, or (0, "") if no server answered."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response["Error"].get("Code", "")
        if isinstance(status := getattr(each, "status", None), int):
            return status, str(status)
    return 0, ""


def is_transient(error: BaseException) -> bool:
    status, code = _answer(error)
    if status:
        return status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES
    return bool(_kinds(error) & (_NETWORK | _GARBLED))


def explain(error: Exception, url: str, endpoint: str | None, failures: int) -> MolmoAssetsError:
    (status, code), kinds = _answer(error), _kinds(error)
    server = re.sub(r"[^/]*@", "", endpoint) if endpoint else "the store"
    gave_up = f"{url}: gave up after {failures} {'try' if failures == 1 else 'tries'}"
    if kinds & _NO_CREDENTIALS:
        return FatalError(f"{url}: no usable credentials were found. {_CREDENTIALS}.")
    if code == "NoSuchBucket":
        return FatalError(f"{url}: {server} has no such bucket. Create it, or check its name and AWS_ENDPOINT_URL.")
    if status in (401, 403) or code == "ExpiredToken":
        return FatalError(f"{url}: {server} refuses access ({code}). Check the credentials and what they may do.")
    if status == 412 or "FileExpired" in kinds:
        return MolmoAssetsError(f"{url} was replaced while it was being read. Start again.")
    if status and is_transient(error):
        return MolmoAssetsError(f"{gave_up}: {server} answers {status} ({code}). Run again later.")
    if is_transient(error):
        return FatalError(f"{gave_up}: {server} cannot be reached. Check the network, and the endpoint's URL.")
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return Missing(f"{url} does not exist. Check the path.")
    if status:
        return MolmoAssetsError(f"{url}: {server} answers {status} ({code}). Check the URL, region and endpoint.")
    if isinstance(error, OSError):
        return explain_os_error(error, url)
    return MolmoAssetsError(f"{url}: {server} cannot be used ({type(error).__name__}). Check the URL and endpoint.")
