"""File modes: a replaced file keeps its permissions, and a run is no more readable than its sources.

The mode of a run's lock file records who may read the run, so that every later writer applies the same restriction.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

LOCK_FILE_NAME = "writer.lock"
_RUN_SUBDIRECTORIES = ("tables", "trials")
_ACL_ATTRIBUTE = "system.posix_acl_access"
_OWNER_ONLY_UMASK = stat.S_IRWXG | stat.S_IRWXO


def compute_umask(sources: Iterable[os.stat_result | None], group_id: int) -> int:
    """Return the mode bits that a file of the group `group_id` must lack to be no more readable than `sources`.

    None stands for a table in memory, which only its owner can read.
    """
    umask = 0
    for source in sources:
        if source is None or not source.st_mode & stat.S_IRGRP:
            return _OWNER_ONLY_UMASK
        if not source.st_mode & stat.S_IROTH:
            umask |= stat.S_IRWXO if source.st_gid == group_id else _OWNER_ONLY_UMASK
    return umask


def read_umask(reference: Path) -> int:
    """Return the mode bits of the classes of users that cannot read the file `reference`, or 0 if it is missing."""
    try:
        status = reference.stat()
    except OSError:
        return 0
    return compute_umask([status], status.st_gid)


def get_run_umask(path: Path) -> int:
    """Return the mode bits that a new file or directory at `path` must lack. Outside a run, that is 0."""
    directory = path.parent.parent if path.parent.name in _RUN_SUBDIRECTORIES else path.parent
    return read_umask(directory / LOCK_FILE_NAME)


def apply_umask(path: Path, umask: int) -> None:
    """Clear the bits `umask` of `path`, unless it is missing, a symlink, another user's, or on a modeless mount."""
    with suppress(OSError):
        mode = path.lstat().st_mode
        if mode & umask and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~umask)


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group, ACL and mode as far as allowed. If the group cannot be copied, it gains no access."""
    status = source.stat()
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(destination, user_id, group_id)
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(destination, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
    mode = status.st_mode & 0o777
    if destination.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # FAT and some network file systems have no modes
        destination.chmod(mode)
