"""Where a home's browser listens. A home keeps its port, so that the links in Dagster's record stay true."""

import os
import socket
from contextlib import suppress
from urllib.parse import urlencode

from filelock import Timeout

from molmo_assets.core.errors import UsageError
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home

HOST = "127.0.0.1"
USUAL_PORT = 3001


def link_to(home: Home, **parameters: str) -> str:
    return f"http://{HOST}:{_port_of(home)}/?{urlencode(parameters)}"


def listen(home: Home, port: int | None, *, other_than: int | None = None) -> socket.socket:
    """Without a `port`: the home's own, or any if that is taken."""
    if port is None and (usual := _port_of(home)) != other_than:
        with suppress(OSError):
            return socket.create_server((HOST, usual))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with --port."
        ) from None


def listen_beside_ui(home: Home, ui_port: int) -> socket.socket:
    """From now on, the home's links lead to it."""
    listener = listen(home, None, other_than=ui_port)
    # While another UI serves the home, the links stay its own. This one is about to be refused.
    with suppress(Timeout), home.lock("ui").acquire(blocking=False):
        if (port := listener.getsockname()[1]) != _port_of(home):
            write_document(home.state / "browser.json", {"port": port})
    return listener


def _port_of(home: Home) -> int:
    return int((read_document(home.state / "browser.json") or {"port": USUAL_PORT})["port"])
