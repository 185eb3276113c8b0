import pytest

from tests.support.browser import chromium
from tests.support.commands import Project
from tests.support.hubs import REPO, FaultyHub
from tests.support.truth import WRIST


@pytest.fixture(scope="session")
def finished(sample_repo, tmp_path_factory):
    """Franka's training shards, in every format. Do not change it."""
    project = Project(tmp_path_factory.mktemp("finished"))
    exports = [
        {"format": "cosmos", "cameras": [WRIST], "samples_per_file": 2},
        {"format": "webdataset", "cameras": [WRIST], "buffer": "55_fixed"},
        {"format": "radym", "cameras": [WRIST]},
        {"format": "lerobot", "cameras": [WRIST], "samples_per_file": 2},
    ]
    with FaultyHub(REPO, sample_repo) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.endpoint)
        project.run(exports=exports)
    return project


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running
