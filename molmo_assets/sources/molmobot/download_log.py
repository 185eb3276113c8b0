"""Which of a house's files are its recordings, and which its cameras'."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from molmo_assets.sources import download_log
from molmo_assets.sources.molmobot.layout import camera_of_video, is_batch_file


def is_wanted(path: str, cameras: Collection[str] | None) -> bool:
    camera = camera_of_video(PurePosixPath(path).name)
    return cameras is None or camera is None or camera in cameras


class DownloadLog(download_log.DownloadLog):
    def is_recording(self, path: str) -> bool:
        return is_batch_file(PurePosixPath(path).name)

    def camera_of(self, path: str) -> str | None:
        return camera_of_video(PurePosixPath(path).name)

    def has_wrong_size(self, file: Path, size: int, shipped_size: int) -> bool:
        if is_batch_file(file.name) and size < shipped_size:
            from molmo_assets.sources.molmobot.comparing import can_be_opened

            return not can_be_opened(file)  # Masks and stats change an h5 file's size, and can shrink it.
        return file.suffix == ".mp4" and size != shipped_size
