"""Adds masks, video names and stats to h5 files, without ever changing one in place."""

import io
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.io.checksums import origin_of, trailer_of, without_trailer
from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.io.file_names import require_utf8
from molmo_assets.io.files import replacing
from molmo_assets.sources.molmobot.h5 import (
    DECODED_MARK,
    MASK,
    OWN_MASK_MARK,
    SHIPPED_MASK,
    Batch,
    open_batch,
    reading,
    record_shipped_mask,
)
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, BatchFile
from molmo_assets.sources.molmobot.trainer.stats import STATS_GROUP, TrajectoryStats

_NAME_BYTES = 100
_STATS_OF = "molmo_assets_stats_of"


@contextmanager
def editing(file: BatchFile, target: Path | None = None, *, dry_run: bool = False) -> Iterator["Editor"]:
    """Edits a copy in memory, and renames it over `target` (the file itself by default).

    HDF5 has no journal: a kill or a full disk during a write in place can lose the whole file.
    """
    require_utf8(file.path, file.label)
    target = target or file.path.resolve()
    with explaining_os_errors(target):
        content = io.BytesIO(without_trailer(before := file.path.read_bytes()))
        with open_batch(file, content, mode="r+") as batch:
            editor = Editor(batch)
            yield editor
        if not dry_run and (editor.has_changed or target != file.path.resolve()):
            with replacing(target) as partial:
                with partial.open("wb") as written:
                    written.writelines([content.getbuffer(), trailer_of(content.getbuffer(), origin_of([before]))])
                if target.exists():
                    _keep_access(target, partial)


def _keep_access(old: Path, new: Path) -> None:
    shutil.copymode(old, new)
    owner = old.stat()
    for user in (owner.st_uid, -1):  # Only root may give a file away; others can still keep its group.
        try:
            return os.chown(new, user, owner.st_gid)
        except PermissionError:
            continue


class Editor:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.has_changed = False

    def set_mask(self, mask: Sequence[bool], decoded: str) -> None:
        """`decoded` is `Rules.decoded_cameras`."""
        h5, held = self.batch.h5, self.batch.own_mask()
        if held is None or held.tolist() != list(mask) or self.batch.decoded_cameras() != decoded:
            with self._changing():
                h5.pop(MASK, None)
                h5[MASK] = np.array(mask, dtype=bool)
                h5[MASK].attrs.update({OWN_MASK_MARK: FORMAT_VERSION, DECODED_MARK: decoded})

    def fill_video_names(
        self, traj: int, cameras: Collection[str] | None, *, only_if_empty: bool = False
    ) -> list[Path]:
        """Returns the videos that it named. A colour video is named even if absent, so that no check misses that."""
        trajectory = self.batch.trajectory(traj)
        named, videos = trajectory.stored_video_names, []
        for camera in trajectory.camera_names:
            if (only_if_empty and named) or (cameras is not None and camera not in cameras):
                continue
            for stream in (camera, camera + DEPTH_SUFFIX):
                video = trajectory.video_path(stream)
                if not named.get(stream) and (stream == camera or video.is_file()):
                    with self._changing():
                        names = trajectory.group.require_group("obs/sensor_data")
                        names.pop(stream, None)
                        names[stream] = np.frombuffer(video.name.encode().ljust(_NAME_BYTES, b"\0"), np.uint8)
                    videos.append(video)
        return videos

    def drop_video_names(self, traj: int, *, keep: Collection[str]) -> None:
        trajectory = self.batch.trajectory(traj)
        for stream in trajectory.stored_video_names:
            if stream.removesuffix(DEPTH_SUFFIX) not in keep:
                with self._changing():
                    del trajectory.group["obs/sensor_data"][stream]

    def set_stats(self, stats: Mapping[int, TrajectoryStats]) -> None:
        h5 = self.batch.h5
        covered = fingerprint([(traj, each.moments()) for traj, each in stats.items()])
        if STATS_GROUP in h5 and h5[STATS_GROUP].attrs.get(_STATS_OF) == covered:
            return
        with self._changing():
            h5.pop(STATS_GROUP, None)
            group = h5.create_group(STATS_GROUP)
            group.attrs[_STATS_OF] = covered
            for traj, each in stats.items():
                each.write(group.create_group(f"traj_{traj}"))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with reading(self.batch.file.label):
            if SHIPPED_MASK not in self.batch.h5:
                record_shipped_mask(self.batch.h5, self.batch.mask())
            self.has_changed = True
            yield
