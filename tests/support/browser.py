"""Headless Chromium that reaches nothing but loopback and local files."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
LOOPBACK = ("127.0.0.1", "::1", "localhost")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    # For the browser's own requests and for web sockets, which routes do not see.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE ::1, EXCLUDE localhost",
]


def is_local(url):
    parts = urlsplit(url)
    return parts.scheme in ("file", "data", "blob") or parts.hostname in LOOPBACK


@dataclass
class Tab:
    page: object
    requests: list = field(default_factory=list)
    """Every address asked for, with those that were aborted."""
    errors: list = field(default_factory=list)
    """Uncaught exceptions and console errors."""


@contextmanager
def chromium():
    """Skips the test if there is none. Keep it no longer than a module: only one can be open at a time."""
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip(f"no browser on PATH: install one of {', '.join(NAMES)}")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


@contextmanager
def open_tab(browser, url, width=1440, height=900, **options):
    with browser.new_context(
        viewport={"width": width, "height": height}, service_workers="block", **options
    ) as context:
        context.route(lambda address: not is_local(address), lambda route: route.abort())
        tab = Tab(context.new_page())
        context.on("request", lambda request: tab.requests.append(request.url))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
        tab.page.goto(url)
        yield tab
