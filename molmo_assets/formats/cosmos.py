"""NVIDIA Cosmos's wdinfo shards. A sample is one episode from one camera."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import orjson

from molmo_assets.episode import Camera
from molmo_assets.files import write_document
from molmo_assets.formats.base import Finished, Format, Group, Pack, Sample, Take
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.formats.tars import npy_bytes, write_tar
from molmo_assets.geometry import quaternions_xyzw
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip, VideoInfo

_ASPECT_RATIOS = ((16, 9), (4, 3), (1, 1), (3, 4), (9, 16))
_STOCK_MIN_FRAMES, _STOCK_MIN_SECONDS, _STOCK_FPS = 121, 4, (10, 60)


class Cosmos(Format):
    keys = frozenset()
    conventions: ClassVar = {
        "sample": "one episode from one camera; each key has its own tree of tars, paired by position",
        "camera": "a line per frame: fx fy cx cy qx qy qz qw tx ty tz, world to camera",
        "action": "float32 (frames - 2, D)",
        "caption": "qwen2p5_7b_caption, the field that Cosmos reads, holds the task instruction",
    }

    def convert(self, take: Take, scratch: Scratch) -> list[Sample]:
        action = scratch.put(npy_bytes(take.action.values.astype(np.float32)))
        samples = []
        for camera in take.cameras:
            video = probe(Clip(camera.video))
            members = {
                "video.mp4": Blob.of_file(camera.video),
                "metas.json": scratch.put(_metas(take, camera, video)),
                "camera.txt": scratch.put(_camera_lines(camera, video)),
                "action.npy": action,
            }
            samples.append(
                Sample(
                    key=f"{take.episode.key.id}-{camera.name.replace('.', '_')}",
                    members=scratch.put_members(members),
                    bucket=_aspect_folder(video),
                    camera=camera.name,
                    facts={"dropped_for": _why_stock_loader_drops(take)},
                )
            )
        return samples

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        members = [sample.members.members() for sample in samples]
        files = []
        for name in members[0]:
            tree, extension = name.split(".")
            files.append(f"{samples[0].bucket}/{tree}/{stem}.tar")
            named = ((f"{sample.key}.{extension}", held[name]) for sample, held in zip(samples, members, strict=True))
            write_tar(folder / files[-1], named)
        return Pack(files, [files[0]] * len(samples), {"tar": f"{stem}.tar"})

    def finish(self, group: Group) -> Finished:
        tars: dict[str, dict[str, int]] = defaultdict(dict)
        dropped: Counter[str | None] = Counter()
        for pack in group.packs():
            tars[pack.bucket][pack.facts["tar"]] = len(pack.samples)
            dropped.update(sample["dropped_for"] for sample in pack.samples)
        for bucket, counts in tars.items():
            wdinfo = {
                "root": str(group.folder / bucket),
                "data_list": list(counts),
                "total_key_count": sum(counts.values()),
                "chunk_size": max(counts.values()),
            }
            write_document(group.folder / bucket / "wdinfo.json", wdinfo, indent=True)
        warnings = [
            f"Cosmos's stock loader would silently drop {count} of {dropped.total()} clips: {why}."
            for why, count in dropped.items()
            if why
        ]
        wdinfos = [f"{bucket}/wdinfo.json" for bucket in tars]
        return Finished(wdinfos, {"wdinfo": wdinfos}, warnings)


def _aspect_folder(video: VideoInfo) -> str:
    """Cosmos reads the aspect ratio from the path of wdinfo.json, and knows only a few."""
    shape = video.width / video.height
    wide, high = min(_ASPECT_RATIOS, key=lambda ratio: abs(math.log(ratio[0] / ratio[1] / shape)))
    return f"aspect_ratio_{wide}_{high}"


def _metas(take: Take, camera: Camera, video: VideoInfo) -> bytes:
    episode = take.episode
    # Cosmos takes any other field of a window for a caption style, and fails on it.
    window = {
        "start_frame": 0,
        "end_frame": video.frames,
        "qwen2p5_7b_caption": episode.scene.instruction or "",
    }
    return orjson.dumps(
        {
            "framerate": take.fps,
            "nb_frames": video.frames,
            "width": video.width,
            "height": video.height,
            "t2w_windows": [window],
            "episode_id": episode.key.id,
            "camera": camera.name,
            "robot": episode.robot,
            "success": episode.success,
        }
    )


def _camera_lines(camera: Camera, video: VideoInfo) -> bytes:
    pose = camera.camera_from_world()
    numbers = np.hstack(
        [camera.intrinsics(video.width, video.height), quaternions_xyzw(pose[:, :3, :3]), pose[:, :3, 3]]
    )
    line = " ".join(["%.9g"] * numbers.shape[1]) + "\n"
    return (line * len(numbers) % tuple(numbers.ravel().tolist())).encode()


def _why_stock_loader_drops(take: Take) -> str | None:
    if not _STOCK_FPS[0] <= take.fps <= _STOCK_FPS[1]:
        return "they are outside 10 to 60 fps (change its min_fps or max_fps)"
    if take.episode.steps < max(_STOCK_MIN_FRAMES, _STOCK_MIN_SECONDS * take.fps):
        return "they are too short, under 121 frames or 4 s (lower its num_video_frames and min_duration)"
    if not take.episode.scene.instruction:
        return "their episodes have no instruction, so the caption is empty"
    return None
