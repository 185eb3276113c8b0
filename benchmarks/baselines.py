"""The methods that users have today, written plainly. They share no code with the product."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np


def parse_row(row: Any) -> Any:
    return json.loads(row.tobytes().decode().rstrip("\0"))


def official_verdicts(path: Path, visibility: Sequence[tuple[str, str]] = ()) -> list[bool]:
    """Ai2's validator on a repaired file: JSON row by row, and decord on three frames of each video."""
    with h5py.File(path) as file:
        numbers = sorted(int(name[5:]) for name in file if name.startswith("traj_"))
        if numbers != list(range(len(numbers))):
            return [False] * len(numbers)
        return [_passes(file[f"traj_{number}"], path.parent, visibility) for number in numbers]


def _passes(episode: h5py.Group, house: Path, visibility: Sequence[tuple[str, str]]) -> bool:
    import decord

    try:
        steps = len(episode["obs/agent/qpos"])
        columns = [*episode["actions"].values(), *episode["obs/agent"].values()]
        if steps < 3 or not len(episode["actions"]) or "obs/agent/qvel" not in episode:
            return False
        for column in columns:
            if len([parse_row(column[step]) for step in range(len(column))]) != steps:
                return False
        points = episode.get("obs/extra/object_image_points")
        for camera, thing in visibility if points is not None else ():
            is_grouped = isinstance(points, h5py.Group)
            if not (points[thing][camera]["num_points"][0, 0] if is_grouped else parse_row(points[0])[thing][camera]):
                return False
        for name in episode["obs/sensor_data"].values():
            reader = decord.VideoReader(str(house / name[:].tobytes().decode().rstrip("\0")))
            if len(reader) != steps:
                return False
            reader.get_batch(np.linspace(0, steps - 1, 3).round().astype(int))
        return len(episode["obs/sensor_data"]) > 0
    except (KeyError, ValueError, RuntimeError, decord.DECORDError):
        return False


def _packages(endpoint: str, repo: str, config: str) -> Iterator[tarfile.TarFile]:
    """One package at a time, with a resolve and a connection for each."""
    import pyarrow.parquet as pq
    import requests
    import zstandard

    base = f"{endpoint}/datasets/{repo}/resolve/main/{config}"
    manifest = requests.get(f"{base}/train_pkgs-00000-of-00001.parquet", timeout=60).content
    for row in pq.read_table(io.BytesIO(manifest)).to_pylist():
        wanted = {"Range": f"bytes={row['offset']}-{row['offset'] + row['size'] - 1}"}
        with (
            requests.get(
                f"{base}/train_shards/{row['shard_id']:05d}.tar", headers=wanted, stream=True, timeout=60
            ) as body,
            tarfile.open(fileobj=zstandard.ZstdDecompressor().stream_reader(body.raw), mode="r|") as tar,
        ):
            yield tar


def serial_download(endpoint: str, repo: str, config: str, dest: Path) -> None:
    for tar in _packages(endpoint, repo, config):
        tar.extractall(dest, filter="data")


def official_steps(endpoint: str, repo: str, config: str) -> Iterator[dict[str, Any]]:
    """Ai2's streaming example: every video to a temporary file, imageio, all frames in lists."""
    for tar in _packages(endpoint, repo, config):
        held = {Path(member.name).name: tar.extractfile(member).read() for member in tar if member.isfile()}
        for name in [name for name in held if name.endswith(".h5")]:
            ending = name.removeprefix("trajectories").replace(".h5", ".mp4")
            with h5py.File(io.BytesIO(held[name])) as file:
                for traj in range(sum(key.startswith("traj_") for key in file)):
                    start = f"episode_{traj:08d}_"
                    videos = [key for key in held if key.startswith(start) and key.endswith(ending)]
                    frames = {key: _all_frames(held.pop(key)) for key in videos}
                    for step, row in enumerate(file[f"traj_{traj}/actions/commanded_action"][()]):
                        yield {"action": parse_row(row)} | {key: each[step] for key, each in frames.items()}


def _all_frames(video: bytes) -> list[Any]:
    import imageio.v2 as imageio

    with tempfile.NamedTemporaryFile(suffix=".mp4") as copy:
        copy.write(video)
        copy.flush()
        with imageio.get_reader(copy.name, format="ffmpeg") as reader:
            return list(reader.iter_data())


def _clips(house: Path, cameras: Sequence[str]) -> Iterator[tuple[h5py.Group, dict[str, Any]]]:
    """Each episode, with every frame of each camera decoded by decord."""
    import decord

    for path in sorted(house.glob("*.h5")):
        with h5py.File(path) as file:
            for episode in (file[name] for name in file if name.startswith("traj_")):
                names = {
                    name: episode[f"obs/sensor_data/{name}"][:].tobytes().decode().rstrip("\0") for name in cameras
                }
                readers = {name: decord.VideoReader(str(house / video)) for name, video in names.items()}
                yield (
                    episode,
                    {name: reader.get_batch(range(len(reader))).asnumpy() for name, reader in readers.items()},
                )


def windows_with_pil(house: Path, cameras: Sequence[str], out: Path) -> None:
    """The reference window writer on 40s20: a JPEG by PIL for each frame of each window. It writes nothing else."""
    from PIL import Image

    with tarfile.open(out, "w") as tar:
        for episode, clips in _clips(house, cameras):
            usable = len(episode["success"]) - 2
            for start in range(0, usable - 21, 20):
                for name, frames in clips.items():
                    for step in range(start, min(start + 41, usable)):
                        buffer = io.BytesIO()
                        Image.fromarray(frames[step]).save(buffer, "JPEG", quality=90)
                        header = tarfile.TarInfo(f"{start}.{name}.{step}.jpg")
                        header.size = buffer.tell()
                        buffer.seek(0)
                        tar.addfile(header, buffer)


def decode_and_encode(house: Path, cameras: Sequence[str], out: Path) -> None:
    """Every frame to RGB, and back through x264 at its default settings."""
    import av

    for _, clips in _clips(house, cameras):
        for frames in clips.values():
            with av.open(str(out), "w", format="mp4") as container:
                stream = container.add_stream("libx264", 15)
                stream.height, stream.width = frames.shape[1:3]
                for frame in frames:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                container.mux(stream.encode(None))
