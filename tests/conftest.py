import gc
import os
import shutil
import socket
import tempfile

import pytest
from filelock import FileLock
from hypothesis import settings

# Before any library reads them. Port 9 is closed, so a test that forgets its hub reaches nothing.
os.environ.update(
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_CACHE=os.path.join(tempfile.gettempdir(), "no-such-cache"),  # noqa: PTH118
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_XET="1",
    HF_TOKEN_PATH=os.path.join(tempfile.gettempdir(), "no-such-token"),  # noqa: PTH118
    DAGSTER_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_PROXY="127.0.0.1,localhost",
)
for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HUGGING_FACE_HUB_TOKEN", "MOLMO_ASSETS_HOME", "DAGSTER_HOME"):
    os.environ.pop(name, None)

from molmo_assets.compute.local import LocalExecutor  # noqa: E402
from molmo_assets.core.progress import Progress  # noqa: E402
from molmo_assets.demo.packing import pack_repo  # noqa: E402
from molmo_assets.demo.sample import SAMPLE, write_houses  # noqa: E402
from tests.support.commands import Project  # noqa: E402
from tests.support.hubs import REPO, FaultyHub  # noqa: E402
from tests.support.town import write_town  # noqa: E402
from tests.support.truth import STORED  # noqa: E402
from tests.support.village import publish_village, write_village  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Else every search for garbage goes through all that the test modules import.


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    connect = socket.socket.connect

    def guarded(self, address):
        assert self.family == socket.AF_UNIX or address[0] in ("127.0.0.1", "::1", "localhost"), address
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", guarded)


@pytest.fixture(scope="session")
def executor():
    with LocalExecutor(2) as running:
        yield running


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a folder that `make` has filled. Parallel test processes share it, so never change it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base

    def made(name, make):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                (base / name).mkdir(exist_ok=True)
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return made


@pytest.fixture(scope="session")
def sample_houses(made_once, executor):
    """The demo's sample in the official layout, with small pictures. To change it, use `houses`."""
    batches = [batch.scaled(0.3) for batch in SAMPLE]
    return made_once("houses", lambda root: write_houses(root, batches, executor, Progress()))


@pytest.fixture(scope="session")
def sample_repo(made_once, sample_houses):
    return made_once("repo", lambda repo: pack_repo(sample_houses, repo))


@pytest.fixture
def houses(sample_houses, tmp_path):
    return shutil.copytree(sample_houses, tmp_path / "houses")


@pytest.fixture(scope="session")
def house(sample_houses, tmp_path_factory):
    """A folder with one small house: serial 5, which is valid, and serial 4, which is not."""
    root = tmp_path_factory.mktemp("house")
    shutil.copytree(STORED[5].h5(sample_houses).parent, STORED[5].h5(root).parent)
    return root


@pytest.fixture
def hub(sample_repo, monkeypatch):
    with FaultyHub(REPO, sample_repo) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.endpoint)
        yield running


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def town_root(made_once, executor):
    return made_once("town", lambda root: write_town(root, executor))


@pytest.fixture
def town(town_root, monkeypatch):
    """A hub with twelve houses in six shards."""
    with FaultyHub(REPO, town_root / "repo") as running:
        monkeypatch.setenv("HF_ENDPOINT", running.endpoint)
        yield running


@pytest.fixture
def village(made_once, town_root, town, tmp_path):
    """Publishes a repo of quick houses on `town`'s hub: `village(train=[[0, 1], [2]])`."""
    houses = made_once("village", lambda root: write_village(root, town_root))
    return lambda **splits: publish_village(town, houses, tmp_path / "repos", **splits)
