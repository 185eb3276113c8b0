"""The hub resource of our own code location."""

from collections.abc import Iterator
from contextlib import contextmanager

from molmo_assets.defs.resources import HubResource
from molmo_assets.demo.source import SAMPLE_REPO, connect
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub


class HubWithSample(HubResource):
    """Access to the Hugging Face hub, and to the demo's synthetic sample through a stand-in on loopback."""

    @contextmanager
    def connect(self, repo: str | None) -> Iterator[Hub | None]:
        with connect(Home.locate(self.home), repo) if repo == SAMPLE_REPO else super().connect(repo) as hub:
            yield hub
