"""What a source that lives in a hub repo offers the pipeline: its shards and packages, and ways to fetch them."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import ClassVar, Generic, Protocol, TypeVar

import pyarrow as pa
from rich.filesize import decimal

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.core.keys import Recording
from molmo_assets.core.progress import Progress
from molmo_assets.io.files import nearest_existing
from molmo_assets.io.hub.client import Hub, HubFile
from molmo_assets.sources.download_log import DownloadLog
from molmo_assets.sources.packages import Package

CONNECTIONS = 8


class Remote(Protocol):
    """A shard on the hub. All threads share it."""

    @property
    def bytes_read(self) -> int: ...

    def doubt(self) -> None:
        """Something looked damaged, so a copy that `hf download` made must now prove itself by its checksum."""


_Remote = TypeVar("_Remote", bound=Remote)


class RepoListing(ABC):
    """A repo at one commit."""

    files: Mapping[str, HubFile]
    splits: Collection[tuple[str, str]]
    """Each with its config."""

    @abstractmethod
    def manifest_name(self, config: str, split: str) -> str:
        """It changes with the manifest, which is read only if no copy of that name is stored."""

    @abstractmethod
    def manifest(self, config: str, split: str) -> pa.Table:
        """The columns of MANIFEST_SCHEMA, and any that fetching will need."""

    @abstractmethod
    def shard_file(self, packages: Sequence[Package]) -> HubFile:
        """The size and hash of the shard that these are in. The hash is empty if the repo lacks it."""


@dataclass(frozen=True)
class ShardAddress:
    hub: Hub
    commit: str
    config: str
    split: str
    id: int
    size: int
    content: str
    manifest: Path
    cache: Path
    """A folder for files that several shards need, which should stay within `cache_bytes`."""
    cache_bytes: int


@dataclass(frozen=True)
class Prefix:
    """What was read of a package in order to scout it."""

    files: list[str]
    """Its recordings, in their stored order."""
    is_whole: bool
    """Whether they are certainly all that the package has."""
    is_in_order: bool = True
    """False if a recording was found behind a video."""
    is_doubtful: bool = False
    """Whether the package looks as if more recordings might follow."""
    bytes_read: int | None = None

    RECORDINGS: ClassVar[str] = "recordings"
    HEAD: ClassVar[str] = "head"
    """The first bytes as they came, if no checksum has covered them. The download goes on from there."""


@dataclass(frozen=True)
class ByteBudget:
    """The most bytes that some downloads may write together."""

    bytes: int
    written: dict[tuple[Package, str], int] = field(default_factory=dict)

    @property
    def asked(self) -> int:
        return sum(list(self.written.values()))

    def take(self, package: Package, path: str, size: int, shard_label: str) -> None:
        self.written[package, path] = size
        if self.asked > self.bytes:
            raise MolmoAssetsError(
                f"{shard_label} unpacks to more than the {decimal(self.bytes)} that "
                "disk_budget leaves for it. Raise the budget, or choose fewer cameras."
            )


@dataclass
class Download(Generic[_Remote]):
    """Packages to fetch from one shard, and how it went."""

    remote: _Remote
    download_log: DownloadLog
    packages: Sequence[Package]
    cameras: Collection[str] | None = None
    prefixes: Mapping[Package, Path] = field(default_factory=dict)
    """Files with the first bytes of packages, which need not be fetched again."""
    room: ByteBudget | None = None
    fetched: list[Package] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cost:
    """An estimate, for `plan`."""

    resolves: int
    ranges: int
    least_scouted_bytes: float
    most_scouted_bytes: float


class Repo(ABC, Generic[_Remote]):
    """Which files a package holds is told by the source's `DownloadLog`, since `status` cannot afford this module."""

    least_recording_share: ClassVar[float] = 0
    """Of a package's bytes."""
    has_exact_sizes: ClassVar[bool] = False
    """Whether fetching a package reads its `size`, in one range, whichever cameras are kept."""

    @abstractmethod
    def listing(self, hub: Hub, commit: str) -> RepoListing:
        """Raises UsageError for a repo that is not of this kind."""

    @abstractmethod
    def open(self, shard: ShardAddress) -> _Remote:
        """It asks the hub nothing yet."""

    @abstractmethod
    def absent_files(
        self, shard: ShardAddress, packages: Sequence[Package], cameras: Collection[str] | None
    ) -> list[str]:
        """The repo's files that fetching these would read, and that only the hub has."""

    @abstractmethod
    def read_prefix(
        self, remote: _Remote, package: Package, folder: Path, *, to_the_end: bool, keep_bytes: int
    ) -> Prefix:
        """Puts its recordings below `folder` / RECORDINGS, and fetches as little video as can be."""

    @abstractmethod
    def download(self, shards: Sequence[Download[_Remote]], progress: Progress, cluster: Executor | None) -> None:
        """Each package arrives whole or not at all. Fills in `fetched` and `errors`, and raises only FatalError."""

    @abstractmethod
    def unpack(self, remote: _Remote, package: Package, folder: Path) -> None:
        """All of one package into an empty folder, with no receipt. Raises PackageFault if it alone cannot be had."""

    @abstractmethod
    def unpacked(self, folder: Path, package: Package) -> Sequence[Recording]:
        """The recordings that `unpack` has put there."""

    @abstractmethod
    def cost(self, manifest: Path, to_fetch: Sequence[Package], to_scout: Sequence[Package]) -> Cost:
        """Of packages of one shard."""

    def recording(self, folder: Path, package: Package, member: str) -> Recording:
        """One of a package's, when that is unpacked in `folder`."""
        house = PurePosixPath(member).parent.as_posix()
        return Recording(folder / member, package.config, package.split, package.part, house)

    def label(self, package: Package) -> str:
        return f"{package.folder}/{package.path}"

    def require_free_disk(self, root: Path, packages: Collection[Package], cameras: Collection[str] | None) -> None:
        """A manifest does not say how much of a package is one camera's, so then only the recordings count."""
        share = 1 if cameras is None else self.least_recording_share
        require_free_bytes(root, int(sum(package.inflated_size for package in packages) * share))


def require_free_bytes(root: Path, needed: int) -> None:
    free = shutil.disk_usage(nearest_existing(root.resolve())).free
    if needed > free:
        raise FatalError(
            f"{root}: the download needs about {decimal(needed)}, but the disk has {decimal(free)} free. "
            "Free some space, or choose fewer shards or cameras."
        )
