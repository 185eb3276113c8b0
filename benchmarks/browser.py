"""The data browser over a synthetic catalog of the release's size, timed in Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.measure import Figures
from molmo_assets.catalog.tables import EPISODES, PACKAGES, catalog_files
from molmo_assets.io.parquet import write_tables

EPISODE_COUNT = 1_700_000
_AT_ONCE = 68_000
_PER_HOUSE, _OBJECTS, _ASSETS = 6, 900, 11_000
_CHANGES = {
    "a click on an object": ("click", "[data-column=object] button"),
    "a click on a bar": ("click", "[data-column=steps] .bar:nth-child(8)"),
    "words": ("type", "thing12 bowl3"),
    "SQL": ("type", "smooth < 0.4 AND list_contains(object_phrases, 'colour3 thing1')"),
    "a sort by a number": ("sort", "path_length"),
    "a sort by text": ("sort", "instruction"),
}
# Playwright's own waits look only every half second.
_SHOWN = """() => new Promise(function look(done) {
    requestAnimationFrame(() => document.querySelector("#episodes[aria-busy=false] .card") ? done() : look(done));
})"""


def write_catalog(home: Path, count: int = EPISODE_COUNT) -> None:
    """Nearly every instruction is distinct, which is the costly case. One column is a user's."""
    files, schema = catalog_files(home / "catalog"), EPISODES.append(pa.field("smooth", pa.float64()))
    slices = (_episodes(start, min(_AT_ONCE, count - start), schema) for start in range(0, count, _AT_ONCE))
    write_tables(files["episodes"], slices, schema)
    write_tables(files["packages"], [], PACKAGES)


def _episodes(start: int, count: int, schema: pa.Schema) -> pa.Table:
    random, row = np.random.default_rng(start), np.arange(start, start + count)

    def text(*pieces: object) -> pa.Array:
        parts = (each if isinstance(each, str) else pa.array(each).cast(pa.string()) for each in pieces)
        return pc.binary_join_element_wise(*parts, "")

    def digests(digits: int) -> pa.Array:
        return pa.array(np.frombuffer(random.bytes(count * digits // 2).hex().encode(), f"S{digits}")).cast(pa.string())

    def lists(*items: pa.Array) -> pa.Array:
        by_row = np.arange(len(items) * count).reshape(len(items), count).T.ravel()
        return pa.ListArray.from_arrays(np.arange(count + 1) * len(items), pa.concat_arrays(items).take(by_row))

    asset = (_ASSETS * random.random(count) ** 3).astype(int)
    thing, house = text("thing", asset * _OBJECTS // _ASSETS), text("house_", row // _PER_HOUSE)
    phrase, receptacle = text("colour", asset % 13, " ", thing), text("bowl", random.integers(0, 200, count))
    kind, steps = row * 9 // EPISODE_COUNT, random.gamma(6, 35, count).astype(int) + 3
    is_valid, config = random.random(count) > 0.02, text("Config", kind)
    columns = {
        "episode_id": digests(16),
        "config": config,
        "split": np.where(row % 50_000 < 500, "val", "train"),
        "part": row % 3,
        "house": house,
        "batch": text(row % 20, "_of_20"),
        "traj": row % _PER_HOUSE,
        "shard_id": row // 420,
        "robot": np.where(kind < 5, "franka", "rby1"),
        "task_type": text("task", kind % 6),
        "instruction": text("Pick up the ", phrase, " and put it in the ", receptacle, " by wall ", row % 97),
        "object": thing,
        "receptacle": receptacle,
        "success": random.random(count) > 0.1,
        "steps": steps,
        "frames": steps - 2,
        "fps": np.where(kind < 5, 1000 / 66, 10),
        "cameras": lists(*(text(name, kind // 5) for name in ("wrist", "shoulder", "exterior"))),
        "downloaded": np.zeros(count, bool),
        "valid": is_valid,
        "reason": pa.array(np.array(["frame_count", "not_finite", "too_short"])[row % 3], mask=is_valid),
        "content_hash": digests(16),
        "source": pa.repeat("synthetic/catalog", count),
        "package": text(house, ".tar.zst"),
        "h5": text(config, "/part0/train/", house, "/trajectories_batch_", row % 20, "_of_20.h5"),
        "object_id": text("a" * 27, asset),
        "object_phrases": lists(thing, phrase, text("small ", phrase), text(phrase, " with mark ", asset)),
    } | {name: random.beta(2, 5, count) for name in ("idle_share", "max_joint_jump", "path_length", "smooth")}
    return pa.table([columns.get(each.name, pa.nulls(count)) for each in schema], schema.names).cast(schema)


def browser(_house: Path, work: Path, _python: Path) -> Figures:
    from playwright.sync_api import sync_playwright

    write_catalog(work)
    command = [sys.executable, "-m", "molmo_assets", "browse", "--home", str(work)]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=shutil.which("chromium")) as tabs:
        page = tabs.new_page(viewport={"width": 1440, "height": 900})
        began = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(word for word in server.stderr.readline().split() if word.startswith("http"))
                yield "browser: s from the command to its address", "", time.perf_counter() - began

                def until_shown(what: str, target: str, began: float, cpu_s: float) -> Figures:
                    page.evaluate(_SHOWN)
                    yield f"browser, 1.7 million episodes: s for {what}", target, time.perf_counter() - began
                    yield f"browser: the server's CPU-s for {what}", "", _cpu_s(server.pid) - cpu_s

                before = time.perf_counter(), _cpu_s(server.pid)
                page.goto(url)
                yield from until_shown("the first screen", "< 2", *before)
                for what, (gesture, target) in _CHANGES.items():
                    page.goto(url)
                    page.evaluate(_SHOWN)
                    before = time.perf_counter(), _cpu_s(server.pid)
                    if gesture == "click":
                        page.locator(target).first.click()
                    elif gesture == "sort":
                        page.select_option("#sort", target)
                    else:
                        page.fill("#query", target)
                        page.press("#query", "Enter")
                    yield from until_shown(what, "< 1", *before)
                    if what == "words":
                        page.locator("#proposals > span").wait_for(timeout=600_000)
                        kind = "as text" if page.locator("#proposals .faint").count() else "by meaning"
                        yield f"browser: s for the first proposals, {kind}", "", time.perf_counter() - before[0]
                yield "browser: the machine's load average", "", os.getloadavg()[0]
                status = Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2]
                yield "browser, 1.7 million episodes: the server's peak MB", "< 1000", int(status.split()[0]) / 1024
            finally:
                server.terminate()


def _cpu_s(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":  # Alone, it needs no generated house.
    with tempfile.TemporaryDirectory() as scratch:
        for measured, wanted, figure in browser(Path(), Path(scratch), Path()):
            print(f"{measured}: {figure:.3g} {wanted and f'(target {wanted})'}", flush=True)
