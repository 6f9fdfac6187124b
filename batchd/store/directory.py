"""The state directory: private, and owned by one process at a time."""

import fcntl
import os
from pathlib import Path

from batchd.errors import BatchdError


def create_file(path: Path) -> int:
    """Open a private file, creating it if need be, so that the directory's owner can open it too."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
    hand_over(path)
    return descriptor


def hand_over(path: Path) -> None:
    """What root makes here would otherwise lock the service's user out. SQLite does the same for its side files."""
    if os.geteuid() == 0 and path.lstat().st_nlink == 1:
        owner = path.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def lock(directory: Path) -> int | None:
    """Take the directory until the returned descriptor is closed; None if another process has it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if directory.stat().st_mode & 0o077:
            directory.chmod(0o700)
        descriptor = create_file(directory / "lock")
    except OSError as error:
        raise BatchdError(
            f"{directory}: cannot be used as the state directory: {error.strerror}."
            " Run as its owner (or with sudo), or set daemon.state_dir."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
