"""The data browser on loopback, and catalogs for it."""

from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import requests

from molmo_assets.browser.address import listen
from molmo_assets.browser.server import serving
from molmo_assets.catalog.tables import CATALOGUED, PACKAGES
from molmo_assets.demo.source import connect
from molmo_assets.io.home import Home

MARKUP = '<img src=x onerror="window.hacked=1"> it\'s 100% "odd"'


@dataclass
class Site:
    url: str

    def get(self, path, parameters=(), status=200, method="GET", **options):
        options.setdefault("headers", {"Origin": self.url} if method == "POST" else {})
        response = requests.request(method, self.url + path, params=parameters, timeout=120, **options)
        assert response.status_code == status, response.text
        return response

    def ask(self, name, parameters=(), **options):
        return self.get(f"/api/{name}", parameters, **options).json()

    def refusal(self, name, parameters=(), **options):
        return self.ask(name, parameters, status=400, **options)["error"]


@contextmanager
def browsing(home):
    with serving(located := Home.locate(home), listen(located, 0), connect) as url:
        yield Site(url)


def made_up_rows(count=120):
    """With nulls, markup, and users' own columns, one of which is a word of SQL."""
    things = ["mug", "mug", "kettle", "apple", MARKUP, None]
    return [
        {
            "episode_id": f"{number * 7919:016x}"[::-1],
            "config": f"Config{number % 2}",
            "split": "train",
            "shard_id": 0,
            "robot": "franka",
            "task_type": "pick",
            "object": (thing := things[number % 6]),
            "object_phrases": [f"red {thing}", "cup"] if thing == "mug" else [],
            "instruction": thing and f"Pick up the {thing}",
            "success": [True, True, True, False, None][number % 5],
            "valid": [True, True, False, None][number % 4],
            "reason": "too_short" if number % 4 == 2 else None,
            "steps": 20 + number * 37 % 101,
            "downloaded": False,
            "source": "made/up",
            "smooth": None if number % 10 == 0 else number * 13 % 50 / 100,
            "order": ["first", "", "last"][number % 3],
        }
        for number in range(count)
    ]


def write_catalog(home, rows):
    (folder := home / "catalog").mkdir(parents=True, exist_ok=True)
    schema = pa.schema([*CATALOGUED, ("smooth", pa.float64()), ("order", pa.string())], CATALOGUED.metadata)
    pq.write_table(pa.Table.from_pylist(rows, schema), folder / "new", row_group_size=50)
    (folder / "new").replace(folder / "episodes.parquet")
    pq.write_table(PACKAGES.empty_table(), folder / "packages.parquet")
    return home
