"""One package into a folder of its own, for a reader that keeps no receipts."""

from contextlib import closing
from pathlib import Path

from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.layout import is_episode_data
from molmo_assets.sources.molmobot.packages import BadPackage, Slice, members
from molmo_assets.sources.packages import Package


def unpack(remote: RemoteFile, package: Package, folder: Path) -> None:
    try:
        _unpack_once(remote, package, folder)
    except BadPackage as error:
        if not error.is_damage:
            raise
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            file.unlink()
        remote.doubt()
        _unpack_once(remote, package, folder)


def _unpack_once(remote: RemoteFile, package: Package, folder: Path) -> None:
    if package.end > remote.file.size:
        raise BadPackage(package, "lies past the end of the shard")
    with closing(remote.chunks(package.offset, package.end)) as chunks:
        for member in members(package, Slice(chunks, package.offset).select(package.offset, package.end)):
            if is_episode_data(member.path.name):
                (folder / member.path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.path).open("wb") as file:
                    file.writelines(member.chunks())
