"""The members of one episode's WebDataset windows. Each frame is encoded once, however many windows hold it."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import intrinsic_matrices
from molmo_assets.formats import latents
from molmo_assets.formats.archives import npz_bytes
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.formats.webdataset.buffers import Buffer
from molmo_assets.recipe.settings import Export, Latents
from molmo_assets.transforms.views import CameraView, ExportedEpisode
from molmo_assets.video.encode import png_bytes
from molmo_assets.video.framing import Framer
from molmo_assets.video.jpeg import JpegEncoder

_Members = dict[str, Blob]


class Windows:
    """A `place` counts exported frames, and runs past both ends in padding. Its time is `place * stride`."""

    def __init__(self, exported: ExportedEpisode, settings: Export, buffer: Buffer, scratch: Scratch) -> None:
        self.exported, self.settings, self.buffer, self.scratch = exported, settings, buffer, scratch
        self.actions, self.states = exported.action.values.astype(np.float32), exported.at_frames(exported.state)
        self.kept = buffer.kept(len(self.states))
        self.windows = buffer.windows(len(self.states), (settings.seed, exported.episode.ref.id))
        if not self.windows:
            raise BadEpisode(Reason.TOO_SHORT, f"its {len(self.states)} frames give no window of '{settings.buffer}'.")
        self.used = {self.frame_at(place) for window in self.windows for place in window}
        self.has_raw = not (settings.latents and settings.latents.only)
        self.poses = [view.camera_from_world().astype(np.float32) for view in exported.views]
        self.intrinsics = [intrinsic_matrices(view.intrinsics()).astype(np.float32) for view in exported.views]
        self.language = [scratch.put(npz_bytes(prompt=np.array(exported.caption(view)))) for view in exported.views]
        self.has_masks = self._all_views_have("masks", [view.camera.masks for view in exported.views])
        self.has_flow = self._all_views_have("flow", [view.camera.flow for view in exported.views])
        self.stored: dict[tuple[str, int, int], Blob] = {}
        """By label, camera and frame (for `lowdim`, place)."""
        self.on_device: dict[tuple[str, int, int], Any] = {}
        """Likewise, the latent encoder's pictures where a GPU decodes them."""

    def _all_views_have(self, what: str, fields: list[Any]) -> bool:
        """The reader rejects a sample in which only some cameras have a label."""
        if any(fields) and not all(fields):
            self.exported.dropped_fields.add(
                f"Clips with {what} in only some of the chosen views are written without {what}."
            )
        return all(fields)

    def frame_at(self, place: int) -> int:
        return min(max(place, self.kept[0]), self.kept[-1])

    def members(self) -> Iterator[_Members]:
        for cam, view in enumerate(self.exported.views):
            self._store_pictures(cam, view)
        for window in self.windows:
            members: _Members = {}
            for cam in range(len(self.exported.views)):
                for place in window:
                    members |= self._of_frame(place, cam, is_first=place == window.start)
                if not self.settings.lowdim:
                    members |= self._of_window(window, cam)
            if self.settings.latents:
                members |= self._latents(window, self.settings.latents)
            yield members

    def _store_pictures(self, cam: int, view: CameraView) -> None:
        def store(label: str, frame: int, content: bytes) -> None:
            self.stored[label, cam, frame] = self.scratch.put(content)

        to_jpeg, to_rgb = JpegEncoder(view.framing, self.settings.quality), Framer(view.framing, "rgb24")
        tensors = view.pictures_on_device(self.used) if self.settings.latents else None
        self.on_device |= {("lat_rgb", cam, frame): picture for frame, picture in (tensors or {}).items()}
        for frame, picture in enumerate(view.source_frames() if self.has_raw or not tensors else ()):
            if frame in self.used and self.has_raw:
                store("rgb", frame, to_jpeg(picture))
            if frame in self.used and self.settings.latents and not tensors:
                store("lat_rgb", frame, to_rgb(picture).to_ndarray().tobytes())
        for frame, depth in enumerate(view.depths() if self.settings.depth else ()):
            if frame in self.used and self.has_raw:
                store("depth", frame, npz_bytes(compress=True, depth=depth))
            if frame in self.used and self.settings.latents:
                store("lat_depth", frame, depth.tobytes())
        for frame in sorted(self.used):
            if self.has_masks and (mask := view.mask(view.times[frame])) is not None:
                store("mask", frame, png_bytes(mask))
            if self.has_flow and (flow := view.flow(view.times[frame])) is not None:
                store("optical_flow", frame, npz_bytes(compress=True, data=flow))

    def _at(self, place: int, cam: int) -> str:
        return f"({place * self.exported.stride},{cam})"

    def _of_frame(self, place: int, cam: int, *, is_first: bool) -> _Members:
        at, frame, members = self._at(place, cam), self.frame_at(place), {}
        for label, extension in (("rgb", "jpg"), ("depth", "npz"), ("mask", "png")):
            if blob := self.stored.get((label, cam, frame)):
                members[f"{label}.{at}.{extension}"] = blob
        has_pair = not is_first and place in self.kept and place - 1 in self.kept
        if has_pair and (flow := self.stored.get(("optical_flow", cam, frame))):
            members[f"optical_flow.{at}.{self._at(place - 1, cam)}.npz"] = flow
        if self.settings.lowdim:
            if ("lowdim", cam, place) not in self.stored:
                self.stored["lowdim", cam, place] = self.scratch.put(npz_bytes(**self._lowdim(place, cam)))
            members[f"lowdim.{at}.npz"] = self.stored["lowdim", cam, place]
        elif self.has_raw:
            members[f"language.{at}.npz"] = self.language[cam]
        return members

    def _values(self, place: int, cam: int) -> dict[str, Any]:
        time, frame = place * self.exported.stride, self.frame_at(place)
        return {
            "time_cam": np.array([time, cam]),
            "timestep": np.array(time),
            "intrinsics": self.intrinsics[cam][frame].copy(),
            "pose": self.poses[cam][frame].copy(),
            "is_pad": np.array(place not in self.kept),
        }

    def _chunk(self, place: int) -> dict[str, Any]:
        stride = self.exported.stride
        rows = place * stride + np.arange(self.settings.horizon)
        last = self.kept[-1] * stride if place > self.kept[-1] else len(self.actions) - 1
        real = rows.clip(self.kept[0] * stride, last)
        return {"action": self.actions[real], "is_pad": real != rows}

    def _lowdim(self, place: int, cam: int) -> dict[str, Any]:
        chunk = self._chunk(place)
        robot = {
            "action": chunk["action"],
            "action_is_pad": chunk["is_pad"],
            "state": self.states[self.frame_at(place)],
        }
        return (
            self._values(place, cam)
            | (robot if self.exported.has_actions else {})
            | {"language": np.array(self.exported.caption(self.exported.views[cam]))}
        )

    def _of_window(self, window: range, cam: int) -> _Members:
        acts = self.exported.has_actions and not cam
        rows = {
            (place * self.exported.stride, cam): self._values(place, cam)
            | ({"action": self._chunk(place)} if acts else {})
            for place in window
        }
        labels = [label for label in next(iter(rows.values())) if label != "is_pad" or self.buffer.pads]
        return {
            f"{label}.{self._at(window.start, cam)}.npz": self.scratch.put(
                npz_bytes(pickled=True, data=np.array({key: row[label] for key, row in rows.items()}, dtype=object))
            )
            for label in labels
        }

    def _latents(self, window: range, settings: Latents) -> _Members:
        # A short last window is filled up, so that all windows' latents have one shape.
        frames = [self.frame_at(min(window.start + n, window[-1])) for n in range(self.buffer.length or len(window))]
        streams = [(label, cam) for label in ("lat_rgb", "lat_depth") for cam in range(len(self.exported.views))]
        streams = [each for each in streams if (*each, frames[0]) in ChainMap(self.stored, self.on_device)]
        clips = (self._clip(label, cam, frames) for label, cam in streams)
        start, members = window.start * self.exported.stride, {}
        for (label, cam), latent in zip(streams, latents.encode_clips(settings, clips), strict=True):
            for number in range(latent.shape[1]):
                members[f"{label}.({start + number},{cam}).npz"] = self.scratch.put(npz_bytes(data=latent[:, number]))
        members[f"lat_language.({start},0).npz"] = latents.encoded_prompt(
            settings, self.exported.instruction, self.scratch.cache
        )
        return members

    def _clip(self, label: str, cam: int, frames: list[int]) -> Any:
        if (label, cam, frames[0]) in self.on_device:
            return [self.on_device[label, cam, frame] for frame in frames]
        content = b"".join(self.stored[label, cam, frame].read() for frame in frames)
        values = np.frombuffer(content, np.uint8 if label == "lat_rgb" else np.float32)
        return values.reshape(len(frames), *self.exported.views[cam].size[::-1], -1)
