"""Streaming, downloading and planning, against the loopback hub."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks import data
from benchmarks.measure import Figures, call, command
from molmo_assets.demo.hub import Handler, LoopbackHub, Served
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA
from molmo_assets.sources.molmobot.layout import RELEASE


class SlowHandler(Handler):
    """50 ms before each answer, and 5 MB/s on each connection."""

    def do_GET(self) -> None:
        time.sleep(0.05)
        super().do_GET()

    def send_chunk(self, file: Served, chunk: bytes) -> None:
        time.sleep(len(chunk) / 5e6)
        super().send_chunk(file, chunk)


@contextmanager
def serving(repo: Path, handler: type[Handler] = Handler) -> Iterator[LoopbackHub]:
    with (
        LoopbackHub(RELEASE, repo, handler) as hub,
        mock.patch.dict(os.environ, HF_ENDPOINT=hub.endpoint, HF_HUB_OFFLINE="0"),
    ):
        yield hub


def hub(house: Path, work: Path, _: Path) -> Figures:
    pack_repo(data.copies(house, work / "one", 1), work / "one-repo")
    with serving(work / "one-repo") as served:
        usual = call("benchmarks.baselines:official_steps", served.endpoint, RELEASE, FRANKA)
        ours = call("molmo_assets:stream_steps", alignment="raw")
    yield (
        "stream_steps: steps per CPU-second, against the official example",
        "",
        (ours.count / ours.cpu_s) / (usual.count / usual.cpu_s),
    )
    yield "decoding alone, against the official example", "", usual.cpu_s / call("benchmarks.least:decode", house).cpu_s
    yield "stream_steps: peak MB", "<= 400", ours.peak_mb
    yield "the official example: peak MB", "", usual.peak_mb

    pack_repo(data.copies(house, work / "many", 16), work / "many-repo", packages_per_shard=80)
    with serving(work / "many-repo", SlowHandler) as served:
        usual = call("benchmarks.baselines:serial_download", served.endpoint, RELEASE, FRANKA, work / "theirs")
        ours = command("download", work / "ours", "--all", "-y")
    yield "download: speed, against one package at a time", ">= 5", usual.wall_s / ours.wall_s

    with serving(data.write_full_size_manifests(work / "manifests")):
        # It ends by finding that the disk cannot hold 8.7 TB.
        ours = command("download", work / "everything", "--all", status=1)
    yield "planning a download of 324,497 packages: seconds", "< 5", ours.wall_s
    yield "planning a download of 324,497 packages: peak MB", "< 1000", ours.peak_mb
