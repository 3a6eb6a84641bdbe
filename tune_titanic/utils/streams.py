"""Output paths that name a stream (an open descriptor, a FIFO or a device), which is written to and never replaced."""

import os
import re
import sys
from pathlib import Path
from typing import IO

STANDARD_OUTPUT = Path("/dev/stdout")
_DESCRIPTOR_PATH = re.compile(r"(/dev|/proc/\d+)(?:/task/\d+)?/fd/(\d+)")
_MAX_SYMLINK_DEPTH = 40


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Follow symlinks one at a time: `Path.resolve` would continue to the file that the descriptor is redirected to."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := _DESCRIPTOR_PATH.fullmatch(str(path)):
            return match
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def find_descriptor(path: Path) -> int | None:
    """Return the descriptor of this process that `path` names, such as 1 for `/dev/stdout`, or None."""
    match = _match_descriptor_path(path)
    return int(match[2]) if match and match[1] in ("/dev", os.path.realpath("/proc/self")) else None


def is_stream(path: Path) -> bool:
    return _match_descriptor_path(path) is not None or (path.exists() and not path.is_file())


def open_stream(path: Path) -> IO[bytes]:
    """Open `path` without truncation. A descriptor is duplicated, which keeps its offset and its append flag."""
    if (descriptor := find_descriptor(path)) is None:
        return path.open("ab")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    return os.fdopen(os.dup(descriptor), "wb")
