"""The checks on one episode. Each returns quietly, or raises BadEpisode with a reason.

What makes an episode unreadable (missing groups, unequal lengths, cut JSON) is raised by the reader.
"""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from molmo_assets.episode import Episode
from molmo_assets.errors import BadEpisode, Reason, suggest
from molmo_assets.keys import VideoCheck
from molmo_assets.recipe.settings import TrustedMasks
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.vectors import by_group, joint_positions
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip, load_decoder
from molmo_assets.video.depth import check_depth_video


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


def check_rows(episode: Episode, min_steps: int) -> None:
    check_length(episode, min_steps)
    check_numbers(episode)
    check_no_empty_action(episode)


def check_length(episode: Episode, min_steps: int) -> None:
    if episode.steps < min_steps:
        raise BadEpisode(Reason.TOO_SHORT, f"it has {episode.steps} steps, fewer than {min_steps}.")


def check_numbers(episode: Episode) -> None:
    joint_positions(episode)
    by_group(episode.qvel, "obs/agent/qvel")
    for key in episode.stored_actions:
        by_group(episode.actions(key), f"actions/{key}")


def check_no_empty_action(episode: Episode) -> None:
    for key in episode.stored_actions:
        rows = episode.actions(key)
        # joint_pos_rel leaves grippers out, and a key that a policy never fills is merely unused.
        may_be_empty = key == "joint_pos_rel" or (key != "joint_pos" and not any(rows))
        if not may_be_empty and not all(rows):
            raise BadEpisode(Reason.EMPTY_ACTION, f"actions/{key} is empty at row {rows.index({}) + 1}.")


def check_cameras(episode: Episode, chosen: Sequence[str] | None) -> None:
    for camera in (camera for camera in episode.cameras.values() if chosen is None or camera.name in chosen):
        if camera.stored_intrinsics is not None:
            camera.intrinsics(width=1, height=1)
        if camera.world_from_camera is not None:
            camera.camera_from_world()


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
    _check_clips([Clip(camera.video) for camera in cameras], episode, rules)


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
    spaced = np.linspace(0, episode.steps - 1, rules.frames_to_check).round().astype(int).tolist()

    def check(video: Clip) -> None:
        check_bitstream(video)
        decoder.scan(video, every_frame=rules.video == "full", also=spaced)

    with ThreadPoolExecutor(decoder.clips_at_once) as threads:
        # In order, so that the reason is the first video's whichever thread ends first.
        list((threads.map if decoder.clips_at_once > 1 else map)(check, videos))


def check_frame_count(clip: Clip, episode: Episode) -> None:
    if (frames := probe(clip).frames) != episode.steps:
        raise BadEpisode(
            Reason.FRAME_COUNT,
            f"{clip.label} has {frames} frames, but traj_{episode.key.traj} has {episode.steps} steps.",
        )
