"""The progress of an upload or a download, on standard error."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_TERMINAL_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.2, 5.0
"""The minimum interval between progress lines, on a terminal and on other streams."""


def make_progress_callback(verb: str, quiet: bool) -> Callable[[int, int], None]:
    """Return a thread-safe `callback(chunk_bytes, total_bytes)` that prints `verb` and the progress unless `quiet`."""
    is_terminal, lock = sys.stderr.isatty(), threading.Lock()
    interval = _TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS
    transferred_bytes, last_print_time = 0, time.monotonic()

    def report_chunk(chunk_bytes: int, total_bytes: int) -> None:
        nonlocal transferred_bytes, last_print_time
        with lock:
            transferred_bytes += chunk_bytes
            if not quiet and (transferred_bytes == total_bytes or time.monotonic() - last_print_time > interval):
                last_print_time = time.monotonic()
                line = f"{verb} {transferred_bytes / 1e6:,.1f} of {total_bytes / 1e6:,.1f} MB"
                end = "\r" if is_terminal and transferred_bytes < total_bytes else "\n"
                with suppress(OSError):  # A closed terminal must not abort the transfer.
                    print(line, end=end, file=sys.stderr, flush=True)

    return report_chunk
