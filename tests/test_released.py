"""What a release has offered, and what must therefore stay. A changed fingerprint redoes terabytes."""

import json
from pathlib import Path

import pytest
import typer

from molmo_assets import build_definitions
from molmo_assets.cli import app
from molmo_assets.engine.job import Job
from molmo_assets.engine.raw_store import RawStore
from molmo_assets.engine.shards import Shard
from molmo_assets.io.home import Home
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.recipe.reading import read_recipe

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
"""As 0.2 gave them. Add to it; never change it."""
# The released default, which a recipe now has to name to keep its files.
COPIED = "format: lerobot, video: copy"
EXPORTS = f"exports: [cosmos, radym, {{format: webdataset, buffer: 40s20}}, {{{COPIED}, name: policy, depth: true}}]"
RECIPES = {
    "repo": f"source: {{repo: a/b}}\n{EXPORTS}",
    "folder": f"source: {{folder: /houses}}\ncameras: [head_camera]\nvalidate: {{video: sampled}}\n{EXPORTS}",
    "radym": "source: {folder: /clips, format: radym}\nexports: [cosmos]",
    "filter": f"source: {{repo: a/b}}\nselect: {{where: success}}\nkeep_raw: false\n{EXPORTS}",
    "quota": f"source: {{repo: a/b}}\nselect: {{episodes: 5}}\nschedule: 0 2 * * *\nexports: [{{{COPIED}}}]",
}


@pytest.fixture
def recipe(request, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(f"name: {request.param}\n{RECIPES[request.param]}")
    return path


def fingerprints(path):
    home, shard = Home(path.parent), Shard("Config", "train", 7, "c" * 64, 100, "manifest", "rows", 2, 90)
    job = Job(home, read_recipe(path), RawStore(home, "store", "a/b", "main", "raw", {}), "commit", (shard,))
    return {stage: step.fingerprint for stage, step in shard_steps(job, shard).items()}


def graph(path):
    repository = build_definitions(path, home=path.parent).get_repository_def()
    nodes = repository.asset_graph.asset_nodes
    return sorted(
        [
            *(f"{node.key.path[1]} after {sorted(key.path[1] for key in node.parent_keys)}" for node in nodes),
            *(f"{node.key.to_user_string()} by {node.partitions_def and node.partitions_def.name}" for node in nodes),
            *(f"check {key.name} of {key.asset_key.path[1]}" for key in repository.asset_graph.asset_check_keys),
            *(f"job {job.name}" for job in repository.get_all_jobs()),
            *(f"trigger {each.name}" for each in (*repository.sensor_defs, *repository.schedule_defs)),
        ]
    )


def flags():
    commands = typer.main.get_command(app).commands
    return sorted(
        f"{name} {flag}" for name, command in commands.items() for each in command.params for flag in each.opts
    )


@pytest.mark.parametrize("recipe", RECIPES, indirect=True)
def test_fingerprints_and_dagsters_names_stay(recipe):
    released = RELEASED["recipes"][read_recipe(recipe).name]
    assert fingerprints(recipe) == released["fingerprints"]
    assert set(released["graph"]) - set(graph(recipe)) == set()


def test_every_flag_stays():
    assert set(RELEASED["flags"]) - set(flags()) == set()
