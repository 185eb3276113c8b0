"""The example plug-ins, installed as packages of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets.core import plugins
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.truth import STORED, WRIST

EXAMPLES = Path(__file__).parents[2] / "examples/plugins"
ROWS = np.arange(58 * 4).reshape(58, 4) / 8


@pytest.fixture
def installed(made_once, monkeypatch):
    def install(target):
        offline = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *offline, "--target", target, *EXAMPLES.iterdir()], check=True
        )

    monkeypatch.syspath_prepend(made_once("plugins", install))
    plugins._installed.cache_clear()
    yield
    plugins._installed.cache_clear()


@pytest.fixture
def recordings(house, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    for name, rows in {"good": ROWS, "short": ROWS[:50], "garbled": ROWS[:, :3], "blind": ROWS}.items():
        np.savetxt(folder / f"{name}.csv", rows, delimiter=",")
        shutil.copy(STORED[5].video(house, WRIST), folder / f"{name}.mp4")
    (folder / "blind.mp4").unlink()
    return folder


def test_a_source_a_transform_and_a_format_work_together(installed, recordings, project):
    keys = {
        "source": {"folder": str(recordings), "format": "csv", "configs": None, "options": {"instruction": "wave"}},
        "transforms": [{"use": "skip_start", "steps": 8}],
        "select": {"where": "frames > 10"},
        "exports": [{"format": "npz", "options": {"compress": True}}, "lerobot"],
    }
    report = project.run(**keys)
    assert (report["state"], project.run(**keys)["work"]) == ("up to date", {})
    assert {row["house"]: row["reason"] for row in project.catalog()} == {
        "good.csv": None,
        "short.csv": "frame_count",
        "garbled.csv": "source_unreadable",
        "blind.csv": "video_missing",
    }
    (arrays,) = map(np.load, project.export("npz").glob("episodes/*"))
    assert [truth.read_mark(picture)[2] for picture in arrays["front"]] == list(range(8, 58))
    assert np.hstack([arrays["state"], arrays["action"]]).tolist() == ROWS[8:].tolist()
    rows = pq.read_table(next(project.export("lerobot").glob("data/*/*.parquet")))
    assert rows["action"].to_pylist() == ROWS[8:, 2:].tolist()
    (row,) = pq.read_table(project.export("lerobot") / "episodes.parquet").to_pylist()
    assert (row["instruction"], project.document("lerobot")["credit"]) == ("wave", None)
    shown = cli("show", row["episode_id"], "--home", project.home, "--out", project.folder / "page.html", "--json").json
    assert shown["valid"]


def test_convert_takes_them_too(installed, recordings, house, tmp_path):
    report = convert(recordings, tmp_path / "a", "lerobot", "--source-format", "csv")
    assert (report["episodes"], report["invalid"]) == (1, 3)
    assert json.loads((tmp_path / "a/meta/info.json").read_text())["total_frames"] == 58
    convert(house, tmp_path / "b", "npz", "--frame-stride", 3)
    (arrays,) = map(np.load, (tmp_path / "b").glob("episodes/*"))
    assert [truth.read_mark(picture)[2] for picture in arrays[WRIST]] == list(range(0, 56, 3))
    np.testing.assert_array_equal(arrays["action"], STORED[5].actions(house)[::3].astype("f4"))


def test_what_does_not_fit_is_refused(installed, recordings, project, tmp_path):
    source = {"folder": str(recordings), "format": "csv", "configs": None}
    assert "cosmos needs poses, and a csv source has none" in project.run(source=source, status=2)["error"]
    error = project.run(source=source, exports=[{"format": "npz", "options": {"compres": True}}], status=2)["error"]
    assert "exports[0].options.compres: unknown key. Did you mean 'compress'" in error
    assert (
        "Did you mean 'csv'" in convert(recordings, tmp_path / "a", "npz", "--source-format", "csvs", status=2)["error"]
    )
