"""Serves the browser from a thread, for as long as a command runs."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from molmo_assets.browser.address import HOST
from molmo_assets.browser.app import make_app
from molmo_assets.browser.episodes import Connect
from molmo_assets.io.home import Home

_SHUTDOWN_S = 1
_LONGEST_ADDRESS = 1 << 20


@contextmanager
def serving(home: Home, listener: socket.socket, connect: Connect) -> Iterator[str]:
    """Gives its address, and closes the listener at the end."""
    config = uvicorn.Config(
        make_app(home, connect),
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        h11_max_incomplete_event_size=_LONGEST_ADDRESS,
    )
    server = uvicorn.Server(config)
    # Its workers inherit `daemon`, so no download or long plan holds up Ctrl-C.
    thread = threading.Thread(target=server.run, args=[[listener]], name="browser", daemon=True)
    with listener:
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join(_SHUTDOWN_S)
