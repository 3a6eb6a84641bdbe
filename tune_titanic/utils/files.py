"""Atomic, durable file writes, and reading and writing safetensors files."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tune_titanic.exceptions import UserError
from tune_titanic.utils.permissions import copy_permissions, get_run_umask
from tune_titanic.utils.streams import is_stream, open_stream

Tensors = dict[str, NDArray[Any]]

_MIN_FREE_BYTES = 2**16


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file that atomically replaces `path` once it is on disk, or `path` itself if it is a device.

    An existing file keeps its permissions; until the replacement, only the owner can read the temporary file.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid4().hex}.part")
    try:
        temporary_path.touch(0o600 if path.exists() else 0o666 & ~get_run_umask(path), exist_ok=False)
        yield temporary_path
        sync_path(temporary_path)
        with suppress(FileNotFoundError):
            copy_permissions(path, temporary_path)
        temporary_path.replace(path)
        sync_directory(path.parent)
    except OSError as error:  # a failed write names no file, and NumPy's gives no cause either
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or (error.errno is None and is_disk_full(path.parent)):
            code = error.errno or errno.ENOSPC
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing. A stream is written to directly, and a regular file is replaced atomically."""
    if is_stream(path):
        with open_stream(path) as stream:
            yield stream
    else:
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            yield file


def is_temporary_file(path: Path) -> bool:
    """Return whether `path` is named like a temporary file of `replace_atomically`."""
    return path.match(f".{'[0-9a-f]' * 32}.part")


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(path: Path) -> None:
    """Sync the entries of `path`, if it is readable and its file system can sync directories."""
    with suppress(OSError):
        sync_path(path)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(0o777 & ~get_run_umask(path), exist_ok=True)
        sync_directory(path.parent)


def is_disk_full(directory: Path) -> bool:
    """Return whether `directory` has almost no free space. Some network file systems report a total size of 0."""
    with suppress(OSError):
        usage = shutil.disk_usage(directory)
        return usage.total > 0 and usage.free < _MIN_FREE_BYTES
    return False


def write_bytes(path: Path, data: bytes) -> None:
    with open_output(path) as file:
        file.write(data)


def serialize_tensors(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    return save({name: np.ascontiguousarray(value) for name, value in tensors.items()}, metadata)


def read_tensors(path: Path, prefix: str = "") -> tuple[Tensors, dict[str, str]]:
    """Return the tensors whose names start with `prefix`, with that prefix removed, and the file's metadata."""
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or was not written by tune-titanic ({error}).") from error


@contextmanager
def translate_corruption_errors(path: Path) -> Iterator[None]:
    """Convert errors in deserialising `path` into a `UserError` that reports it as damaged."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, EOFError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UserError(f"{path} is damaged: {cause}") from error


def check_format(path: Path, format_version: int, max_version: int) -> None:
    if format_version > max_version:
        raise UserError(
            f"{path} has format {format_version}, and this release reads up to {max_version}. Upgrade tune-titanic."
        )
