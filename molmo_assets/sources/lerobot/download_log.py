"""The files of a fetched episode: `episode_000007/rows.parquet`, and beside it `<camera>.mp4`."""

from pathlib import PurePosixPath

from molmo_assets.sources import download_log

ROWS_FILE = "rows.parquet"


def video_file(camera: str) -> str:
    return f"{camera}.mp4"


class DownloadLog(download_log.DownloadLog):
    def is_recording(self, path: str) -> bool:
        return PurePosixPath(path).name == ROWS_FILE

    def camera_of(self, path: str) -> str | None:
        return PurePosixPath(path).stem if path.endswith(".mp4") else None
