"""Lets the demo's recipe run anywhere that a real one does, by serving its repo on loopback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.core.progress import Progress
from molmo_assets.demo.hub import LoopbackHub
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub

DEMO_RECIPE = Path(__file__).with_name("recipe.yaml")
SAMPLE_REPO = "molmo-assets/synthetic-sample"


def ensure_sample(home: Home, progress: Progress) -> Path:
    repo = home.root / "synthetic-sample"
    with explaining_os_errors(repo), home.lock("sample"):
        if not repo.exists():
            from molmo_assets.demo.sample import write_sample_repo

            with LocalExecutor() as executor:
                write_sample_repo(repo, executor, progress)
    return repo


@contextmanager
def connect(home: Home, repo: str | None) -> Iterator[Hub | None]:
    if repo == SAMPLE_REPO:
        with LoopbackHub(repo, ensure_sample(home, Progress())) as stand_in:
            yield Hub(repo, stand_in.endpoint, token=None, why_offline=None)
    else:
        yield Hub(repo) if repo else None
