"""Measures each speed target against its baseline, and prints a table of medians."""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from benchmarks import data
from benchmarks.measure import command

SUITES = (
    "hub",
    "validation",
    "exports",
    "lerobot_export",
    "floors",
    "episode_loader",
    "episode_mixing",
    "episode_growth",
    "shard_loader",
    "radym_loader",
    "selection",
    "flow",
    "quota",
    "lists",
    "scouting",
    "forecast",
    "browser",
    "growth",
    "publishing",
    "release",
    "cluster",
    "gpu",
)
"""Each is a module with a function of its name."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--house", type=Path, help="keep the generated episodes in this folder, for the next run")
    parser.add_argument("--lerobot-python", type=Path, default=Path(".venv-lerobot/bin/python"))
    options = parser.parse_args()
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        DAGSTER_DISABLE_TELEMETRY="1",
        HF_ENDPOINT="http://127.0.0.1:9",
    )

    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        root = options.house or Path(scratch) / "house"
        house = root / data.SPLIT / "house_0" if root.exists() else data.write_house(root)
        # The official scripts need repaired files, and exports are measured apart from validation.
        command("repair", root)
        command("validate", root)
        for name in options.only * options.repeats:
            suite = getattr(import_module(f"benchmarks.{name}"), name)
            with tempfile.TemporaryDirectory() as work:
                for what, target, figure in suite(house, Path(work), options.lerobot_python):
                    print(f"{what}: {figure:.4g}", flush=True)
                    figures[what, target].append(figure)
    print("\n| what | target | median | range |\n|---|---|---|---|")
    for (what, target), values in figures.items():
        print(f"| {what} | {target} | {statistics.median(values):.3g} | {min(values):.3g} to {max(values):.3g} |")


if __name__ == "__main__":
    main()
