"""What needs no server. The rest is in tests/postgres."""

import sys

import pytest

from tests.support.commands import cli


@pytest.mark.parametrize(
    ("settings", "said"),
    [("storage: {postgres: {postgres_url: x}}", "pip install 'molmo-assets[postgres]'"), ("storage: [", "is not YAML")],
)
def test_settings_that_cannot_work_are_explained(project, monkeypatch, settings, said):
    monkeypatch.setitem(sys.modules, "dagster_postgres", None)
    (project.home / "dagster").mkdir(parents=True)
    (project.home / "dagster/dagster.yaml").write_text(settings)
    assert said in cli("run", project.recipe(), "--home", project.home, status=2).err
