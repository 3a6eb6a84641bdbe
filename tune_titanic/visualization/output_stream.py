"""Standard streams that suppress write errors, such as those of a closed pipe or terminal."""

import os
import sys
import threading
from contextlib import suppress
from typing import TextIO

_STREAM_ERRORS = (OSError, ValueError)
"""A closed file object raises `ValueError`."""
_REDIRECT_LOCK = threading.Lock()


class FailSafeStdout:
    """Writes to the current `sys.stdout`. Text that cannot be written is dropped."""

    @property
    def encoding(self) -> str:
        return getattr(sys.stdout, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        if sys.stdout is not None:
            with suppress(*_STREAM_ERRORS):
                try:
                    sys.stdout.write(text)
                except UnicodeEncodeError:
                    sys.stdout.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        flush_or_discard(sys.stdout)

    def isatty(self) -> bool:
        with suppress(AttributeError, *_STREAM_ERRORS):
            return sys.stdout.isatty()
        return False


def flush_or_discard(stream: TextIO | None) -> None:
    """Empty the buffer of `stream`. Buffered text would fail again at exit, and set the exit status to 120."""
    if stream is None:
        return
    try:
        stream.flush()
    except _STREAM_ERRORS:
        with suppress(AttributeError, *_STREAM_ERRORS):
            _flush_to_null_device(stream)


def _flush_to_null_device(stream: TextIO) -> None:
    descriptor = stream.fileno()
    is_inheritable = os.get_inheritable(descriptor)
    with _REDIRECT_LOCK, open(os.dup(descriptor), "wb") as original, open(os.devnull, "wb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), descriptor, is_inheritable)
        try:
            stream.flush()
        finally:
            os.dup2(original.fileno(), descriptor, is_inheritable)
