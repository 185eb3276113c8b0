"""A few real frames of some episodes, small enough for Dagster's event log."""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import av
import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.sources.base import Source
from molmo_assets.video.container import open_video
from molmo_assets.video.pyav import decode_sparingly
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip, Picture
from molmo_assets.viewer.markdown import as_text, markdown_table

_MOST_EPISODES = 6
_FRAMES = 3
_FRAME_BOX = (136, 78)
_GAP = 2
_SHEET_BYTES = 20_000
_TEXT_BYTES = 300
_QUALITIES = (80, 70, 55, 45, 35, 25, 15, 5)


def sheet_of_episodes(task: tuple[Source, Sequence[EpisodeRef], Cameras | None]) -> str:
    """Runs in a worker. Each episode shows another of its cameras. Empty if their files are gone."""
    source, episodes, cameras = task
    entries = []
    for number, ref in enumerate(episodes):
        with suppress(BadEpisode, OSError):
            episode = source.episode(ref)
            chosen = episode.choose_cameras(cameras_for(cameras, episode.robot))
            entries.append((chosen[number % len(chosen)].clip(), episode.scene.instruction))
    return contact_sheet(entries) if entries else ""


def contact_sheet(entries: Iterable[tuple[Clip, str | None]]) -> str:
    """A markdown table of the first few (video, caption) pairs. A bad video gets a sentence in place of frames."""
    chosen = list(islice(entries, _MOST_EPISODES))
    if not chosen:
        return "No episodes."
    share = _SHEET_BYTES // len(chosen) - _TEXT_BYTES
    rows = ([_frames_cell(video, share), _short_text(caption or "")] for video, caption in chosen)
    return markdown_table(["first, middle and last frame", "instruction"], rows)


def _frames_cell(video: Clip, most_bytes: int) -> str:
    try:
        gaps = ((0, 0), (0, _GAP), (0, 0))
        strip = np.hstack([np.pad(each, gaps, constant_values=255) for each in _spread_frames(video)])[:, :-_GAP]
        while True:
            for quality in _QUALITIES:
                if len(cell := f"![frames](data:image/webp;base64,{_webp(strip, quality)})") <= most_bytes:
                    return cell
            strip = strip[::2, ::2]
    # A picture is never worth failing a run for, whatever the video or the machine does.
    except (BadEpisode, av.FFmpegError, OSError, ValueError, MemoryError) as error:
        return _short_text(f"No frames: {error}")


def _spread_frames(clip: Clip) -> list[Picture]:
    """Evenly from first to last. Besides those, it decodes only frames that they can be built on."""
    with open_video(clip) as (container, stream):
        track = Track(clip, container, stream)
        packets = [(each.pts, each) for each in track.packets() if each.pts is not None]
        times = sorted(time for time, packet in packets if track.shows(packet))
        if not (times and stream.codec_context.width and stream.codec_context.height):
            raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} is empty.")
        wanted = {times[round(place)] for place in np.linspace(0, len(times) - 1, _FRAMES)}
        needed: set[int] = set()
        keyframe = earlier_keyframe = 0
        for index, (time, packet) in enumerate(packets):
            if packet.is_keyframe:
                earlier_keyframe, keyframe = keyframe, index
            if time in wanted:  # A frame that shows before its keyframe leans on the group before.
                needed.update(range(keyframe if time >= packets[keyframe][0] else earlier_keyframe, index + 1))

        scale = min(_FRAME_BOX[0] / stream.codec_context.width, _FRAME_BOX[1] / stream.codec_context.height)
        width, height = (
            max(1, round(stream.codec_context.width * scale)),
            max(1, round(stream.codec_context.height * scale)),
        )
        codec, pictures = stream.codec_context, []
        for each in (*(packets[index][1] for index in sorted(needed)), None):
            for frame in (frame for frame in decode_sparingly(codec, each, wanted) if frame.pts in wanted):
                small = frame.reformat(width, height, "rgb24", interpolation="AREA", threads=1)
                pictures.append(small.to_ndarray().astype(np.uint8))
    if len(pictures) < len(wanted):
        raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} is cut off or damaged.")
    return pictures


def _webp(picture: Picture, quality: int) -> str:
    codec: Any = av.CodecContext.create("libwebp", "w")
    codec.height, codec.width = picture.shape[:2]
    codec.pix_fmt, codec.options = "yuv420p", {"quality": str(quality)}
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
    return base64.b64encode(b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))).decode()


def _short_text(text: str) -> str:
    """Cut before it is escaped, so that no escape is cut in half."""
    kept = text[:_TEXT_BYTES]
    while len(as_text(kept).encode()) > _TEXT_BYTES:
        kept = kept[:-8]
    return as_text(kept) + "…" * (kept != text)
