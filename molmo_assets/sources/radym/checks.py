"""Runs the checks on a Radym clip, and describes it whether it passes or not."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.robots import UNKNOWN_ROBOT
from molmo_assets.io.file_names import require_utf8
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.radym.contents import parse_exr, parse_png
from molmo_assets.sources.radym.episodes import read_clip, read_outline, require_depth_of_every_frame
from molmo_assets.sources.radym.layout import RadymClip
from molmo_assets.validation import checks
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.self_test import blaming
from molmo_assets.validation.verdicts import Verdict, with_depth_checked
from molmo_assets.video.container import probe
from molmo_assets.video.encode import exr_bytes, png_bytes
from molmo_assets.video.types import Clip

_SAMPLED_FRAMES = 3


def describe_clip(clip: RadymClip) -> Verdict:
    """What is known without opening a file."""
    return Verdict(clip.episode_key, robot=UNKNOWN_ROBOT, cameras=tuple(clip.views))


def outline_clip(clip: RadymClip) -> Verdict:
    """Adds the length and scene of the first view that can be read. It rejects nothing: a recipe may skip views."""
    for view in clip.views:
        with suppress(BadEpisode):
            steps, scene = read_outline(clip, [view])
            return replace(describe_clip(clip), steps=steps, frames=steps, scene=scene)
    return replace(describe_clip(clip), reason=Reason.VIDEO_UNREADABLE, detail=clip.about("no view can be read."))


def rejected_clip(clip: RadymClip, verdict: Verdict, why: BadEpisode) -> Verdict:
    return replace(verdict, reason=why.reason, detail=clip.about(_below_root(clip, why.sentence)))


def judge_clip(clip: RadymClip, rules: Rules) -> Verdict:
    """Bad data gives a reason. Only a fault of the machine, such as a missing permission, raises."""
    verdict = replace(describe_clip(clip), lacks_image_points=bool(rules.visibility))
    chosen = cameras_for(rules.cameras, UNKNOWN_ROBOT)
    try:
        require_utf8(clip.root / clip.name, "its files")
        steps, scene = read_outline(clip, chosen)
        verdict = replace(verdict, steps=steps, frames=steps, scene=scene)
        episode = read_clip(clip, chosen)
        checks.check_length(steps, rules.min_steps)
        checks.check_cameras(episode, chosen)
        if rules.video:
            for camera in episode.cameras.values():
                _check_video(episode, camera, rules)
                _check_zipped_pictures(clip, camera, _frames_to_decode(episode.video_length, rules))
        verdict = with_depth_checked(verdict, lambda: _check_depth(clip, episode, rules), rules)
    except BadEpisode as why:
        return rejected_clip(clip, verdict, why)
    return replace(verdict, depth_fault=verdict.depth_fault and _below_root(clip, verdict.depth_fault))


def _below_root(clip: RadymClip, sentence: str) -> str:
    """A stored verdict must not depend on where the collection lies."""
    return sentence.replace(f"{clip.root}/", "")


def _check_depth(clip: RadymClip, episode: Episode, rules: Rules) -> None:
    for camera in episode.cameras.values():
        if camera.depths:
            require_depth_of_every_frame(clip, camera.name, episode.video_length)
            for frame in _frames_to_decode(episode.video_length, rules) if rules.video else ():
                camera.depths(frame)


def _check_video(episode: Episode, camera: Camera, rules: Rules) -> None:
    try:
        checks.check_videos(replace(episode, cameras={camera.name: camera}), replace(rules, cameras=None))
    except BadEpisode as why:  # Every view's video has the same short label.
        raise BadEpisode(why.reason, why.sentence.replace(Clip(camera.video).label, str(camera.video))) from None


def _frames_to_decode(steps: int, rules: Rules) -> list[int]:
    """`structure` takes the first, whose header is the only place that states a size."""
    count = {"full": steps, "sampled": _SAMPLED_FRAMES}.get(rules.video or "", 1)
    spaced = np.linspace(0, steps - 1, min(steps, max(count, rules.frames_to_check)))
    return [round(frame) for frame in spaced]


def _check_zipped_pictures(clip: RadymClip, camera: Camera, frames: list[int]) -> None:
    video = probe(Clip(camera.video))
    for field, read in (("mask", camera.masks), ("flow", camera.flow)):
        if read is None:
            continue
        for frame in frames:
            height, width = read(frame).shape[:2]
            if (width, height) != (video.width, video.height):
                sizes = f"{height}x{width}, but the video is {video.height}x{video.width}"
                raise BadEpisode(Reason.RESOLUTION, f"frame {frame} of {clip.path(camera.name, field)} is {sizes}.")


@cache
def require_working_pictures() -> None:
    values = np.arange(16, dtype=np.uint8).reshape(4, 4)
    with blaming("The reader of depth and masks", "av OpenEXR"):
        found = parse_png(png_bytes(values)), *parse_exr(exr_bytes({"Z": values}), "Z")
        if not np.array_equal(found, [values, values]):
            raise ValueError("it gives other values")
