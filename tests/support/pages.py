"""Makes episode pages as a user would, and changes a home behind them."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.commands import Project, cli
from tests.support.truth import STORED


def id_of(project, serial):
    return next(row["episode_id"] for row in project.catalog() if STORED[serial].is_row(row))


def show(project, episode, folder, *flags, status=0):
    """`episode` is a serial number, or what a user would type."""
    name = id_of(project, episode) if isinstance(episode, int) else episode
    return cli(
        "show", name, "--home", project.home, "--out", folder / "page.html", "--json", *flags, status=status
    ).json


def copy_of(project, folder):
    shutil.copytree(project.home, folder / "home", ignore=shutil.ignore_patterns("dagster", "*.tar"))
    return Project(folder)


def change_row(project, serial, **columns):
    path = project.home / "catalog" / "episodes.parquet"
    rows = [row | columns if STORED[serial].is_row(row) else row for row in project.catalog()]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
