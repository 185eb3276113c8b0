"""How many requests and bytes it takes to read a package's h5 files."""

import random
from dataclasses import replace

import pytest
import zstandard

from molmo_assets.demo.packing import tar_bytes, write_split
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.prefixes import bytes_to_scout, read_prefix
from molmo_assets.sources.packages import Package
from tests.support.hubs import REPO, FaultyHub

SIZE = 12_000_000


def scouted(folder, share, batches, ratio, inflated=None):
    """Files that compress by `ratio` stand for h5 files. Returns requests, bytes, the bytes needed, and the package."""
    noise, solid = random.Random(0), int(1000 * ratio)
    h5 = {
        f"house_0/trajectories_batch_{batch + 1}_of_20.h5": b"".join(
            noise.randbytes(solid) + bytes(1000 - solid) for _ in range(int(SIZE * share / batches / solid))
        )
        for batch in range(batches)
    }
    video = "house_0/episode_00000000_head_camera_batch_1_of_20.mp4", noise.randbytes(int(SIZE * (1 - share)))
    packed = zstandard.compress(tar := tar_bytes([*h5.items(), video]), 1)
    write_split(folder / "repo", "Config", "train", [[(0, "house_0.tar.zst", packed)]])
    package = Package("Config", "train", "house_0.tar.zst", 0, 512, len(packed), len(tar), 0)
    package = package if inflated is None else replace(package, inflated_size=inflated)
    with FaultyHub(REPO, folder / "repo") as hub:
        client, commit = hub.client(), hub.branches["main"]
        remote = RemoteFile(client, commit, next(file for file in client.files(commit) if file.path.endswith(".tar")))
        prefix = read_prefix(remote, package, folder / "out", to_the_end=False, keep_bytes=package.size)
    assert {name: (folder / "out/recordings" / name).read_bytes() for name in prefix.files} == h5
    assert (folder / "out/head").read_bytes() == packed[: remote.bytes_read]
    return hub.traffic["shard_requests"], remote.bytes_read, len(packed) - len(video[1]), package


@pytest.mark.parametrize(
    ("share", "batches", "ratio"), [(0.03, 1, 0.3), (0.065, 1, 0.22), (0.12, 5, 0.35), (0.22, 9, 0.27), (0.39, 1, 0.27)]
)
def test_two_requests_read_little_more_than_the_h5_files(tmp_path, share, batches, ratio):
    requests, read, needed, package = scouted(tmp_path, share, batches, ratio)
    least, most = bytes_to_scout(package)
    assert requests <= 2
    assert least <= read <= min(most, 1.15 * needed + 200_000)


@pytest.mark.parametrize("inflated", [0, SIZE + 300_000, 100 * SIZE])
def test_a_manifest_that_misleads_costs_a_third_request_and_not_the_videos(tmp_path, inflated):
    requests, read, needed, _ = scouted(tmp_path, 0.3, 6, 0.3, inflated)
    assert (requests, read < needed + 600_000) == (3, True)
