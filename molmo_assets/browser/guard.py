"""Keeps other web sites out. Any page in the user's browser can send requests to 127.0.0.1."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, since a tunnel may have another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' blob:; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        refusal = _refusal(Headers(scope=scope), scope["method"], scope["path"])
        await (PlainTextResponse(refusal, 403) if refusal else self._app)(scope, receive, with_headers)


def _refusal(headers: Headers, method: str, path: str) -> str | None:
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _OWN_HOST.fullmatch(host):
        return "The data browser answers only as 127.0.0.1 or localhost. From another machine, use an SSH tunnel."
    # A link, such as Dagster's, may lead to the page itself. That holds no data.
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and path != "/"
    if is_foreign or (origin != f"http://{host}" and (origin or method not in ("GET", "HEAD"))):
        return "The data browser answers only its own page."
    return None
