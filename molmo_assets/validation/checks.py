"""The checks on one episode. Each returns quietly, or raises BadEpisode with a reason.

What makes an episode unreadable (missing groups, unequal lengths, cut JSON) is raised by the reader.
"""

import json
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason, suggest
from molmo_assets.core.keys import VideoCheck
from molmo_assets.core.vectors import Vectors, fits_float32
from molmo_assets.recipe.settings import TrustedMasks
from molmo_assets.recipe.values import ANY_ROBOT, Cameras, cameras_for
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.depth import check_depth_video
from molmo_assets.video.types import Clip


@dataclass(frozen=True)
class Rules:
    min_steps: int = 3
    visibility: tuple[tuple[str, str], ...] = ()
    cameras: Cameras | None = None
    video: VideoCheck | None = "full"
    """None leaves videos unchecked."""
    frames_to_check: int = 0
    decoder: str = "auto"
    ignore_shipped_mask: bool = False
    trusted_masks: TrustedMasks = "shipped"
    requires_depth: bool = True
    """If not, a fault of an episode's depth is noted, and only what reads depth leaves the episode out."""
    decode_first: Callable[[], Container[Clip]] | None = None
    """Work that has to decode anyway, called once the cheap checks have passed. It gives the videos that were sound."""

    @property
    def decoded_cameras(self) -> str:
        """As stored beside a mask: empty if no video is decoded, else the choice of cameras as JSON."""
        return json.dumps(self.cameras, sort_keys=True) if self.video in ("sampled", "full") else ""

    def is_covered_by(self, decoded_cameras: str, robot: str | None) -> bool:
        """Whether the validation that stored `decoded_cameras` decoded every video that these rules would."""
        if not decoded_cameras:
            return False
        decoded, wanted = cameras_for(json.loads(decoded_cameras), robot), cameras_for(self.cameras, robot)
        return decoded is None or (wanted is not None and set(wanted) <= set(decoded))


FOR_ANY_RECIPE = Rules(cameras={ANY_ROBOT: ()}, video=None)


def check_length(steps: int, min_steps: int) -> None:
    if steps < min_steps:
        raise BadEpisode(Reason.TOO_SHORT, f"it has {steps} steps, fewer than {min_steps}.")


def check_cameras(episode: Episode, chosen: Sequence[str] | None) -> None:
    for camera in (camera for camera in episode.cameras.values() if chosen is None or camera.name in chosen):
        arrays = [camera.intrinsics_for(width=1, height=1)] if camera.intrinsics is not None else []
        arrays += [camera.camera_from_world()] if camera.world_from_camera is not None else []
        for length in {len(array) for array in arrays} - {episode.video_length}:
            sentence = f"camera {camera.name} has {length} rows for {episode.video_length} frames."
            raise BadEpisode(Reason.LENGTH_MISMATCH, sentence)


def check_steps(episode: Episode, vectors: Mapping[str, Vectors]) -> None:
    """What the built-in sources hold by their making, and users' code need not."""
    frames = [-1, *episode.frames, *episode.last_frames, episode.video_length]
    if any(before >= after for before, after in pairwise(frames)):
        raise BadEpisode(Reason.LENGTH_MISMATCH, f"its frames do not ascend within 0 to {episode.video_length - 1}.")
    for name, each in vectors.items():
        if (shape := np.shape(each.values)) != (wanted := (len(episode), len(each.names))):
            sentence = f"its {name} has the shape {shape}, but its steps and names call for {wanted}."
            raise BadEpisode(Reason.LENGTH_MISMATCH, sentence)
        if not fits_float32(each.values):
            raise BadEpisode(Reason.NOT_FINITE, f"its {name} holds a value that is not finite.")


def check_visibility(first_points: Mapping[str, Mapping[str, int]], pairs: Sequence[tuple[str, str]]) -> None:
    for camera, thing in pairs:
        seen = first_points.get(thing, {}).get(camera)
        if seen is None:
            hint = suggest(camera, first_points[thing]) if thing in first_points else suggest(thing, first_points)
            raise BadEpisode(Reason.VISIBILITY_UNRECORDED, f"it does not record whether {camera} sees {thing}. {hint}")
        if not seen:
            raise BadEpisode(Reason.NOT_VISIBLE, f"{camera} does not see {thing} in the first frame.")


def check_videos(episode: Episode, rules: Rules) -> None:
    cameras = episode.choose_cameras(cameras_for(rules.cameras, episode.robot))
    if not cameras:
        raise BadEpisode(Reason.CAMERA_MISSING, "it has no cameras.")
    _check_clips([camera.clip() for camera in cameras], episode, rules)


def check_depth_videos(episode: Episode, rules: Rules) -> None:
    cameras = episode.choose_cameras(cameras_for(rules.cameras, episode.robot))
    videos = [Clip(camera.depth_video) for camera in cameras if camera.depth_video]
    _check_clips(videos, episode, rules)
    for video in videos:
        check_depth_video(video)


def _check_clips(videos: Sequence[Clip], episode: Episode, rules: Rules) -> None:
    for video in videos:
        check_frame_count(video, episode)
    if rules.video == "structure" and not rules.frames_to_check:
        return
    decoder = load_decoder(rules.decoder)
    spaced = np.linspace(0, episode.video_length - 1, rules.frames_to_check).round().astype(int).tolist()
    sound = rules.decode_first() if rules.decode_first else ()

    def check(video: Clip) -> None:
        check_bitstream(video)
        if video not in sound:
            decoder.scan(video, every_frame=rules.video == "full", also=spaced)

    with ThreadPoolExecutor(decoder.clips_at_once) as threads:
        # In order, so that the reason is the first video's whichever thread ends first.
        list((threads.map if decoder.clips_at_once > 1 else map)(check, videos))


def check_frame_count(clip: Clip, episode: Episode) -> None:
    if (frames := probe(clip).frames) != episode.video_length:
        raise BadEpisode(
            Reason.FRAME_COUNT,
            f"{clip.label} has {frames} frames, but traj_{episode.ref.traj} has {episode.video_length} steps.",
        )
