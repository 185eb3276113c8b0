"""The manual's examples work, and its tables are whole."""

import re
import shlex
from pathlib import Path

import pytest

from molmo_assets.catalog.tables import EPISODES
from molmo_assets.errors import Reason
from molmo_assets.recipe.settings import Export
from tests.support.commands import cli

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_the_recipe_runs(hub, tmp_path, page):
    (tmp_path / "recipe.yaml").write_text(blocks(page, "yaml")[0])
    report = cli("run", tmp_path / "recipe.yaml", "--home", tmp_path, "--json").json
    assert [export["episodes"] for export in report["exports"]] == [report["valid"]] * 2 != [0, 0]


def test_the_commands_run(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [cli(*shlex.split(line)[1:]) for line in blocks("docs/commands.md", "sh")[0].splitlines()]
    assert "of 4 episodes: all is well" in results[-1].out


def test_the_python_example_runs(hub, capsys):
    exec(blocks("docs/python.md", "python")[0])
    assert "put it in the bowl" in capsys.readouterr().out


def test_every_reason_column_and_export_key_is_described():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in (*Reason, *EPISODES.names, *Export.model_fields) if f"`{name}`" not in manual] == []
