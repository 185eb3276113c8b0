"""`molmo-assets ui` in a process of its own: the real web server and the real daemon."""

import socket
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

import requests

from tests.support.commands import start_cli
from tests.support.workers import eventually


@dataclass
class Server:
    url: str
    said: str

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
def serving(home, command="ui"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with start_cli(command, "--home", home, "--port", port) as process:
        try:
            said = "".join(takewhile(lambda line: "The Dagster UI is at" not in line, process.stderr))
            assert process.poll() is None, said
            yield Server(f"http://127.0.0.1:{port}", said)
        finally:
            process.terminate()
            ending = process.stderr.read()
    assert (process.returncode, "Stopping the UI" in ending) == (0, True), ending
