"""Runs the command line as a user would, and keeps a home and recipes for it."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import pyarrow.parquet as pq
import yaml

from molmo_assets.cli import main
from molmo_assets.core.errors import DamageFound
from molmo_assets.core.progress import Progress
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.hub.retries import RetryPolicy
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe
from tests.support.hubs import REPO
from tests.support.shortcuts import recorded_in, warm_workers
from tests.support.truth import SHOULDER, WRIST

FLAGS = {
    "cosmos": ["--depth", "--resize", "64x96"],
    "webdataset": ["--buffer", "20_r2"],
    "radym": ["--depth"],
    "lerobot": ["--depth"],
}
"""For each format, flags that take it off its quickest path."""
TWO_CAMERAS = ["--cameras", WRIST, SHOULDER]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, status=0, answer=""):
    """In this process, which saves importing Dagster each time."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["molmo-assets", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.StringIO(answer)),
        warm_workers(),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            result = Result(ending.code or 0, out.getvalue(), err.getvalue())
    assert result.status == status, result.err + result.out
    assert "Traceback" not in result.err
    return result


def convert(source, out, format, *flags, status=0):
    """Returns the report. Any export that it makes must also pass `verify`."""
    report = cli("convert", source, out, "--format", format, "--json", *flags, status=status).json
    if not status:
        assert cli("verify", out, "--json", "--num-workers", 1).json["ok"]
    return report


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "molmo_assets", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


class RaisingRunner(DirectRunner):
    has_mended = False

    def perform(self, stages, shard=None):
        failures = super().perform(stages, shard)
        is_mending = any(isinstance(each.error, DamageFound) for each in failures) and not self.has_mended
        self.has_mended |= is_mending
        for failure in () if is_mending else failures:
            raise failure.error
        return failures


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.stores_runs = False
        """Whether Dagster keeps its record in the home, which takes longer than small data's work does."""

    @cached_property
    def instance(self):
        import dagster

        return dagster.DagsterInstance.ephemeral()

    def recipe(self, name="mugs", source=None, **keys):
        """By default: Franka's two training shards, as one Cosmos export."""
        origin = {} if source and "folder" in source else {"repo": REPO}
        recipe = {"name": name, "source": origin | {"configs": [FRANKA]} | (source or {})}
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(recipe | {"exports": [{"format": "cosmos"}]} | keys))
        return path

    def run(self, *arguments, status=0, **keys):
        with contextlib.nullcontext() if self.stores_runs else recorded_in(self.instance):
            return cli("run", self.recipe(*arguments, **keys), "--home", self.home, "--json", status=status).json

    def bare(self, executor, *arguments, goes_on=False, **keys):
        """Without Dagster, which costs more than small data's work does. Returns the work; raises the first error."""
        recipe = read_recipe(self.recipe(*arguments, **keys))
        hub = recipe.source.repo and Hub(recipe.source.repo, token=None, retry_policy=RetryPolicy(first_wait_s=0.001))
        return (
            (DirectRunner if goes_on else RaisingRunner)(Home.locate(self.home), recipe, hub, executor, Progress())
            .all()
            .work
        )

    def status(self, name="mugs"):
        recipes = cli("status", "--home", self.home, "--json").json["recipes"]
        return next(each for each in recipes if each["recipe"] == name)

    def plan(self, *arguments, **keys):
        return cli("plan", self.recipe(*arguments, **keys), "--home", self.home, "--json").json

    def query(self, sql, *flags):
        return cli("query", sql, "--home", self.home, "--json", *flags).json

    def export(self, name="cosmos", recipe="mugs", split="train"):
        return self.home / "exports" / recipe / name / split

    def document(self, *arguments, **keys):
        return json.loads((self.export(*arguments, **keys) / "export.json").read_text())

    def catalog(self, table="episodes"):
        return pq.read_table(self.home / "catalog" / f"{table}.parquet").to_pylist()
