"""The hub and the executor, as Dagster resources."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import dagster as dg
from pydantic import Field

from molmo_assets.compute.cluster import Cluster, Work, check_cluster, request_for
from molmo_assets.compute.executor import Executor
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.compute.ray import RayExecutor, decoder_on_cluster
from molmo_assets.defs.naming import USUAL_KEYS, ResourceKeys
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import TOKEN_VARIABLE, Hub, find_token, usual_endpoint
from molmo_assets.recipe.settings import Recipe
from molmo_assets.sources.base import load_source
from molmo_assets.video.choice import choose_decoder

_first_use = threading.Lock()


class HubResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Access to the Hugging Face hub. Dagster stores and shows this config, so it never holds the token."""

    token_variable: str = Field(
        default=TOKEN_VARIABLE,
        description="The variable that holds the token. If it is unset, the saved login is used, or none.",
    )
    endpoint: str | None = Field(default=None, description="By default HF_ENDPOINT, or the public hub.")
    home: str | None = Field(default=None, description="Runs that name the same home share one request budget.")

    @contextmanager
    def connect(self, repo: str | None) -> Iterator[Hub | None]:
        """Yields None for a source that is not a repo."""
        endpoint = (self.endpoint or usual_endpoint()).rstrip("/")
        budgets = Home.locate(self.home).state / "hub" if self.home else None
        yield Hub(repo, endpoint, find_token(self.token_variable), budgets=budgets) if repo else None


class DecodeExecutor(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where episodes are decoded, checked and converted."""

    workers: int | None = Field(default=None, description="Overrides the recipe's compute.workers.")

    def for_recipe(self, home: Home, recipe: Recipe, work: Work = "convert") -> Executor:
        """On a cluster, `work` decides whether a task holds a share of a GPU."""
        workers = self.workers or recipe.compute.workers
        if recipe.compute.executor == "local":
            with _first_use:
                return _local_executor(workers)
        return RayExecutor(Cluster.of(home, recipe), request_for(recipe, work), workers)

    def check(self, home: Home, recipe: Recipe) -> str:
        """Fails, before any work, if the recipe's cluster or decoder cannot do it. Says what will decode."""
        if recipe.compute.executor == "local":
            load_source(Path(), recipe.source).self_test()
            return choose_decoder(recipe.compute.decoder).why
        check_cluster(home, recipe)
        return decoder_on_cluster(home, recipe)


def resources(hub: HubResource, keys: ResourceKeys = USUAL_KEYS) -> dict[str, object]:
    return dict(zip(keys, _lasting(hub), strict=True))


@cache
def _lasting(hub: HubResource) -> tuple[HubResource, DecodeExecutor]:
    """Definitions merge only if their resources are the very same objects."""
    return hub, DecodeExecutor()


@cache
def _local_executor(workers: int | None) -> LocalExecutor:
    """Kept for the life of the process, so that a run of many shards starts its workers once."""
    executor = LocalExecutor(workers)
    atexit.register(executor.close)
    return executor
