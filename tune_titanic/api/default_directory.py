"""Choosing an unused directory for a new run."""

import os
import threading
from datetime import datetime
from itertools import count
from pathlib import Path
from weakref import WeakValueDictionary

from tune_titanic.io.table import Source
from tune_titanic.storage.directory import RunDirectory

_RESERVATION_LOCK, _RESERVED_DIRECTORIES = threading.Lock(), WeakValueDictionary[Path, RunDirectory]()
"""Directories that searches in other threads have chosen and not yet created."""


def choose_default_directory(train: Source | None) -> RunDirectory:
    stem = "titanic" if train is None else Path(train).stem if isinstance(train, str | os.PathLike) else "table"
    return find_unused_directory(f"runs/{stem}-{datetime.now():%Y%m%d-%H%M%S}")


def find_unused_directory(base: str | os.PathLike[str]) -> RunDirectory:
    """Reserve and return the first of `base`, `base-2`, `base-3` and so on that is absent or empty."""
    candidates = (RunDirectory(f"{Path(base)}-{number}" if number > 1 else base) for number in count(1))
    with _RESERVATION_LOCK:
        unused = next(candidate for candidate in candidates if not _is_used(candidate.path))
        _RESERVED_DIRECTORIES[unused.path] = unused
    return unused


def _is_used(path: Path) -> bool:
    return path.is_file() or any(path.glob("*")) or path in _RESERVED_DIRECTORIES
