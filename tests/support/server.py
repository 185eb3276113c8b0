"""`molmo-assets ui` in a process of its own: the real web server and the real daemon."""

import signal
import socket
import time
from contextlib import contextmanager

import requests

from tests.support.commands import start_cli


def eventually(found, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)
    return value


class Server:
    def __init__(self, url):
        self.url = url

    def ask(self, query):
        answer = requests.post(f"{self.url}/graphql", json={"query": query}, timeout=60).json()
        assert "errors" not in answer, answer
        return next(iter(answer["data"].values()))

    def turn_on(self, sensor):
        (node,) = eventually(
            lambda: self.ask("{repositoriesOrError {... on RepositoryConnection {nodes {name location {name}}}}}")[
                "nodes"
            ]
        )
        place = f'repositoryName: "{node["name"]}", repositoryLocationName: "{node["location"]["name"]}"'
        started = self.ask(
            f'mutation {{startSensor(sensorSelector: {{{place}, sensorName: "{sensor}"}}) {{__typename}}}}'
        )
        assert started == {"__typename": "Sensor"}


@contextmanager
def serving(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with start_cli("ui", "--home", home, "--port", port) as process:
        try:
            assert any("The Dagster UI is at" in line for line in process.stderr)
            yield Server(f"http://127.0.0.1:{port}")
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
