"""A synthetic episode's videos, encoded as the release's are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from molmo_assets.demo.marks import stamp
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.scene import Depth, draw_ball, render_floor
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, BatchFile
from molmo_assets.video.depth import encode_depth
from molmo_assets.video.types import Picture


def write_videos(file: BatchFile, traj: int, motion: Motion) -> None:
    for camera in motion.rig.cameras:
        has_fault = camera == motion.rig.fixed_cameras[0]
        path = file.path.with_name(file.video_name(traj, camera))
        with ExitStack() as stack:
            add_colour = stack.enter_context(_encoding(path, motion, camera, is_depth=False))
            add_depth = None
            if camera in motion.rig.wrist_cameras:
                depth_path = path.with_name(file.video_name(traj, camera + DEPTH_SUFFIX))
                add_depth = stack.enter_context(_encoding(depth_path, motion, camera, is_depth=True))
            for step, (picture, depth) in enumerate(render(motion, camera)):
                if not (has_fault and motion.fault == "short_video" and step == motion.steps - 1):
                    add_colour(picture)
                if add_depth:
                    add_depth(encode_depth(depth))
        if has_fault and motion.fault == "missing_video":
            path.unlink()
        if has_fault and motion.fault == "damaged_video":
            damage_frame(path, 0)


def render(motion: Motion, camera: str) -> Iterator[tuple[Picture, Depth]]:
    lens, place, floor = motion.lens(camera), motion.rig.cameras.index(camera), None
    for step, pose in enumerate(motion.poses(camera)):
        if floor is None or camera in motion.rig.wrist_cameras:
            floor = render_floor(lens, pose, motion.serial)
        picture, depth = floor[0].copy(), floor[1].copy()
        for ball in motion.balls(step):
            draw_ball(picture, depth, lens, pose, ball)
        stamp(picture, motion.serial, place, step, black=0, white=255)
        stamp(depth, motion.serial, place, step, black=0.1, white=0.5)
        yield picture, depth


def damage_frame(video: Path, packet: int) -> None:
    """Zeroes part of one picture's data. The file still opens, and has all its frames."""
    with av.open(video) as container:
        entry = container.streams.video[0].index_entries[packet]
        start, size = entry.pos + entry.size * 3 // 4, entry.size // 8
    with video.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@contextmanager
def _encoding(path: Path, motion: Motion, camera: str, *, is_depth: bool) -> Iterator[Any]:
    lens, rate = motion.lens(camera), Fraction(f"{1000 / motion.step_ms:.2f}")
    preset = "medium" if motion.scale == 1 else "veryfast"
    options = {"crf": "23" if is_depth else "25", "preset": preset, "threads": "1"}
    # At these presets x264's AVX-512 code depends on uninitialised memory, so each run would give other pictures.
    options["x264-params"] = "cpu-independent=1"
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264rgb" if is_depth else "libx264", rate, options)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
            lens.width,
            lens.height,
            "rgb24" if is_depth else "yuv420p",
        )

        def add(picture: Picture) -> None:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))

        yield add
        container.mux(stream.encode(None))
