"""The manual's settings for Postgres, against a real server."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import cli
from tests.support.manual import blocks
from tests.support.server import serving
from tests.support.town import VALID, exported
from tests.support.village import QUICK
from tests.support.workers import eventually

pytest.importorskip("dagster_postgres")
psycopg2 = pytest.importorskip("psycopg2")
PASSWORD = "never-shown"


@pytest.fixture(scope="module")
def server():
    """Its port. Postgres refuses to run as root."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "Install PostgreSQL's server, as with `apt install postgresql`, or put its initdb on PATH."
    programs = Path(found).resolve().parent
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(folder, **user)
        Path(folder, "password").write_text(PASSWORD)

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", "data", *arguments], cwd=folder, check=True, **user)

        run("initdb", "--username=molmo", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        yield port
        run("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture
def url(server, project, monkeypatch):
    (settings,) = (each for each in blocks("docs/scaling.md", "yaml") if "postgres_url" in each)
    (project.home / "dagster").mkdir(parents=True)
    (project.home / "dagster/dagster.yaml").write_text(settings)
    project.stores_runs = True
    monkeypatch.setenv("DAGSTER_PG_URL", url := f"postgresql://molmo:{PASSWORD}@127.0.0.1:{server}/postgres")
    return url


def rows(url, sql):
    with psycopg2.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def test_commands_and_the_ui_keep_their_records_there(url, village, project):
    def shard_runs():
        return rows(url, "SELECT status FROM runs WHERE pipeline_name = 'mugs_shard'")

    village(train=[[0]])
    assert project.run(**QUICK)["state"] == "up to date"
    assert set(rows(url, "SELECT status FROM runs")) == {("SUCCESS",)}
    village(train=[[0], [1], [3]])
    with serving(project.home) as ui:
        ui.turn_on("mugs_hub_sensor")
        eventually(lambda: shard_runs() == [("SUCCESS",)] * 2, 240)
    assert "cosmos_shards" not in project.run(**QUICK)["work"]
    assert exported(project) == [(house, traj) for house in (0, 1, 3) for traj in VALID]
    assert list(project.home.glob("dagster/**/*.db")) == []
    assert len(rows(url, "SELECT * FROM dynamic_partitions")) >= 3
    cli("forget", "mugs", "--home", project.home, "-y")
    assert rows(url, "SELECT * FROM dynamic_partitions") == []


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("molmo:", "other:", 'password authentication failed for user "other"'),
        ("postgresql:", "postgres:", "must read postgresql://USER"),
        ("127.0.0.1:", "127.0.0.1:port", "must read postgresql://USER"),
        (None, None, "DAGSTER_PG_URL, which is not set"),
    ],
)
def test_a_wrong_address_is_explained_without_its_password(url, project, monkeypatch, right, wrong, said):
    monkeypatch.setenv("DAGSTER_PG_URL", url.replace(right, wrong)) if right else monkeypatch.delenv("DAGSTER_PG_URL")
    monkeypatch.setattr("dagster_postgres.utils.calculate_delay", lambda **_: 0)
    result = cli("run", project.recipe(), "--home", project.home, status=1 if "failed" in said else 2)
    assert (said in result.err, PASSWORD in result.err + result.out) == (True, False), result.err
