"""Errors that are shown to users as they are. Each names the file, the cause and the remedy."""

import difflib
import errno
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum


class MolmoAssetsError(Exception):
    """Some work failed; other work can go on."""

    exit_status = 1


class FatalError(MolmoAssetsError):
    """No further work can succeed until the user acts: no access, no network, no disk."""


class UsageError(MolmoAssetsError):
    """A wrong argument or recipe."""

    exit_status = 2


class DamageFound(MolmoAssetsError):
    """A file of ours is not as we wrote it. It has been marked, so that the next pass makes it again."""


class Reason(str, Enum):
    """Why an episode is rejected. The values are stored in catalogs, so they never change."""

    SHIPPED_MASK = "shipped_mask"
    EXISTING_MASK = "existing_mask"
    H5_UNREADABLE = "h5_unreadable"
    FILE_NAME = "file_name"
    READER_ERROR = "reader_error"
    TRAJECTORY_NUMBERING = "trajectory_numbering"
    ACTIONS_MISSING = "actions_missing"
    ACTIONS_WRONG = "actions_wrong"
    STATE_MISSING = "state_missing"
    LENGTH_MISMATCH = "length_mismatch"
    TOO_SHORT = "too_short"
    ROW_UNREADABLE = "row_unreadable"
    NOT_FINITE = "not_finite"
    EMPTY_ACTION = "empty_action"
    NOT_VISIBLE = "not_visible"
    VISIBILITY_UNRECORDED = "visibility_unrecorded"
    CAMERA_MISSING = "camera_missing"
    CAMERA_INVALID = "camera_invalid"
    DEPTH_MISSING = "depth_missing"
    DEPTH_INVALID = "depth_invalid"
    RESOLUTION = "resolution"
    VIDEO_MISSING = "video_missing"
    VIDEO_UNREADABLE = "video_unreadable"
    VIDEO_DAMAGED = "video_damaged"
    VIDEO_ROTATED = "video_rotated"
    FRAME_COUNT = "frame_count"
    DECODER_CRASHED = "decoder_crashed"
    DECODER_HUNG = "decoder_hung"
    WORKER_KILLED = "worker_killed"
    SOURCE_UNREADABLE = "source_unreadable"
    TRANSFORM = "transform"
    TIMESTAMPS = "timestamps"
    OFFSETS = "offsets"

    def __str__(self) -> str:
        return self.value


MISFITS = (
    Reason.CAMERA_MISSING,
    Reason.VISIBILITY_UNRECORDED,
    Reason.ACTIONS_MISSING,
    Reason.ACTIONS_WRONG,
    Reason.DEPTH_MISSING,
    Reason.RESOLUTION,
)
"""When no episode passes and these are among the reasons, the settings are the likely fault."""


class BadEpisode(MolmoAssetsError):
    """One episode cannot be used. It is counted and named, and the rest go on."""

    def __init__(self, reason: Reason, sentence: str) -> None:
        super().__init__(reason, sentence)
        self.reason = reason
        self.sentence = sentence

    def __str__(self) -> str:
        return self.sentence


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    completions = [choice for choice in by_lower_case if choice.startswith(word.lower())]
    nearest = difflib.get_close_matches(word.lower(), completions or by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_lower_case.values()) or '(there are none)'}."


_MACHINE_FAULTS = {errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


def is_machine_fault(error: BaseException) -> bool:
    """Whether a failed read says nothing about the data, and so must not become a stored verdict."""
    if isinstance(error, MemoryError):
        return not hasattr(error, "errno") or _is_out_of_memory()
    return isinstance(error, OSError) and error.errno in _MACHINE_FAULTS


def is_software_fault(error: BaseException) -> bool:
    """Whether code is at fault, ours or a library's. Parsers answer bad bytes with other kinds."""
    return isinstance(error, TypeError | AttributeError | NameError | ImportError | AssertionError)


def add_note(error: BaseException, note: str) -> None:
    """As the method does, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]


def reader_error(what: str, error: BaseException) -> BadEpisode:
    """For a software fault that only some episodes bring out, and that so must not fail their shard."""
    return BadEpisode(
        Reason.READER_ERROR,
        f"molmo-assets failed on {what} ({type(error).__name__}: {error}). That need not be a fault of the data; "
        "please report it.",
    )


def require_utf8_folder(folder: object) -> None:
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{ascii(str(folder))[1:-1]}: a name in this path is not UTF-8. Rename that folder.") from None


def _is_out_of_memory() -> bool:
    """FFmpeg also reports a lack of memory when a damaged header asks for an absurd amount."""
    try:
        mmap.mmap(-1, 256 << 20).close()
    except OSError:
        return True
    return False


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_os_error(error: OSError, where: object) -> MolmoAssetsError:
    path = error.filename or where
    if is_disk_full(error):
        return FatalError(
            f"{path}: the disk is full ({error.strerror}). Free some space and run again; finished work is kept."
        )
    if error.errno == errno.ENOLCK:
        return FatalError(
            f"{path}: its file system cannot lock files, and locks keep runs apart. Use a folder on a local disk, or "
            "have this one mounted with locks: NFS 4, NFS 3 with its lock service, or Lustre with the option flock."
        )
    return MolmoAssetsError(f"{path}: {error.strerror or error}. Check the path and its permissions.")


@contextmanager
def explaining_os_errors(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain_os_error(error, where) from error
