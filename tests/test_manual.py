"""The manual's examples work, and its tables are whole."""

import re
import shlex
import shutil

import pytest

from molmo_assets.catalog.tables import EPISODES
from molmo_assets.cli import app
from molmo_assets.core.errors import Reason
from molmo_assets.demo.packing import house_package, write_split
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Compute, Export, Select, SourceSettings, Validation
from tests.support import recorded
from tests.support.commands import cli
from tests.support.manual import ROOT, blocks
from tests.support.radym import GOOD
from tests.support.templates import FRONT_KEY, WRIST_KEY, write_template
from tests.support.town import write_commercial


def test_the_readmes_recipe_runs_and_its_lines_load_it(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pick.yaml").write_text(blocks("README.md", "yaml")[0])
    assert "lerobot-train" in cli("run", "pick.yaml").out
    exec(blocks("README.md", "python")[0], names := {})
    assert [each.shape for each in names["sample"]["images"].values()] == [(1, 224, 224, 3)] * 2
    assert names["sample"]["action"].shape == (16, 8)


@pytest.mark.parametrize(("page", "exports"), [("docs/recipes.md", 2), ("docs/formats.md", 4)])
def test_the_recipe_runs(hub, tmp_path, page, exports):
    (tmp_path / "recipe.yaml").write_text(blocks(page, "yaml")[0])
    report = cli("run", tmp_path / "recipe.yaml", "--home", tmp_path, "--json").json
    assert [export["episodes"] for export in report["exports"]] == [report["valid"]] * exports and report["valid"]


def test_the_page_on_your_own_data_runs(made_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(made_once("recorded", recorded.unpack) / "3.0-h264", tmp_path / "my-robot-data")
    (tmp_path / "mine.yaml").write_text(blocks("docs/own-data.md", "yaml")[0])
    ran, _ = (cli(*shlex.split(line)[1:]) for line in blocks("docs/own-data.md", "sh")[0].splitlines())
    assert "mine: up to date" in ran.out
    assert "Recorded in our lab" in (tmp_path / "molmo-home/exports/mine/lerobot/train/README.md").read_text()


def test_the_commands_run(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [cli(*shlex.split(line)[1:]) for line in blocks("docs/commands.md", "sh")[0].splitlines()]
    assert "of 4 episodes: all is well" in results[-1].out


def test_the_python_example_runs(hub, capsys):
    exec(blocks("docs/python.md", "python")[0])
    assert "put it in the bowl" in capsys.readouterr().out


def test_the_training_example_prints_what_its_page_shows(hub, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    exec(blocks("docs/training.md", "python")[0])
    assert f"```\n{capsys.readouterr().out}```" in (ROOT / "docs/training.md").read_text()


def test_the_page_on_your_own_code_runs(hub, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/plugins.md", "python")[0])
    (tmp_path / "smooth.yaml").write_text(blocks("docs/plugins.md", "yaml")[0])
    (export,) = cli("run", tmp_path / "smooth.yaml", "--home", tmp_path / "home", "--json").json["exports"]
    assert (export["complete"], export["episodes"]) == (True, 4)


@pytest.mark.parametrize("page", ["docs/transforms.md", "docs/co-training.md"])
def test_the_pages_on_shaping_run(hub, tmp_path, monkeypatch, page):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_template(tmp_path / "my-robot-data", sizes={WRIST_KEY: (54, 96), FRONT_KEY: (48, 64)})
    (tmp_path / "recipe.yaml").write_text(blocks(page, "yaml")[0])
    (export,) = cli("run", tmp_path / "recipe.yaml", "--home", tmp_path / "home", "--json").json["exports"]
    assert (export["complete"], export["episodes"]) == (True, 3 if "transforms" in page else 4)


def test_the_selection_page_runs(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mugs.yaml").write_text(blocks("docs/selection.md", "yaml")[0])
    planned, ran, asked = (cli(*shlex.split(line)[1:]) for line in blocks("docs/selection.md", "sh")[0].splitlines())
    assert ("scout" in planned.out, "All of them are taken" in ran.err, "mug" in asked.out) == (True, True, True)


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_ready_recipe_fits_its_source(hub, path, sample_repo, house, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "simulated").symlink_to(house)
    if path.stem == "radym-clips":
        GOOD[0].write(tmp_path / "radym")
    write_commercial(repo := shutil.copytree(sample_repo, tmp_path / "repo"), {(0, 1): "*"})
    if path.stem == "molmobot-trainer":
        package = house_package(next(house.rglob("*.h5")).parent)
        for config, parts in read_recipe(path).source.parts.items():
            write_split(repo, config, "train", [[(part, "house_0.tar.zst", package)] for part in parts])
    hub.publish(repo)
    outlook = cli("plan", path, "--home", tmp_path / "home", "--json").json
    assert (outlook["recipe"], len(outlook["shards"]) > 0) == (path.stem, True)


def test_every_reason_column_key_and_command_is_described():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    models = Export, SourceSettings, Select, Validation, Compute
    keys = [field.alias or name for model in models for name, field in model.model_fields.items()]
    commands = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert [
        name for name in (*Reason, *EPISODES.names, *keys, *commands) if not re.search(rf"[`.]{name}[` ]", manual)
    ] == []


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page.name,
                anchor,
            )
