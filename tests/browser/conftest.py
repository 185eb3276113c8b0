import shutil

import pytest

from tests.support.browsing import browsing, made_up_rows, write_catalog
from tests.support.commands import Project
from tests.support.hubs import REPO, FaultyHub
from tests.support.truth import SHOULDER

OWN_CODE = """
def late(episode):
    return episode.select(range(5, len(episode)))

def seconds(episode) -> float:
    return len(episode) * 0.066
"""


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    with browsing(write_catalog(tmp_path_factory.mktemp("made-up"), made_up_rows())) as site:
        yield site


@pytest.fixture(scope="session")
def partly_fetched(made_once, sample_repo, executor):
    """Serials 1 to 3 are downloaded and exported, and 4 to 7 only scouted. To change it, use `own`."""

    def run(folder):
        (folder / "own_code.py").write_text(OWN_CODE)
        with FaultyHub(REPO, sample_repo) as hub, pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_ENDPOINT", hub.endpoint)
            Project(folder).bare(
                executor,
                select={"where": "house = 'house_1'"},
                cameras=[SHOULDER],
                validate={"video": "structure"},
                transforms=["own_code:late"],
                columns={"seconds": "own_code:seconds"},
                exports=[{"format": "lerobot", "to": str(folder / "mirror")}],
            )

    return Project(made_once("partly-fetched", run))


@pytest.fixture
def own(partly_fetched, tmp_path):
    shutil.copytree(partly_fetched.home, tmp_path / "home")
    return Project(tmp_path)


@pytest.fixture
def site(own):
    with browsing(own.home) as running:
        yield running


@pytest.fixture(autouse=True)
def no_model(monkeypatch, tmp_path):
    """Whether or not the extra `search` is installed."""
    monkeypatch.setenv("MOLMO_ASSETS_SEARCH_MODEL", str(tmp_path))
