"""Orderly termination of the commands that write one output."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNAL_EXIT_OFFSET = 128


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM, SIGHUP and a broken pipe into a silent `SystemExit`, so that temporary files are removed.

    The exit status is 128 plus the signal's number. A signal that is ignored or already handled is left alone.
    """
    signals = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        signals = []

    def raise_exit(number: int, frame: FrameType | None) -> None:
        if not isinstance(sys.exception(), SystemExit):  # a second signal must not interrupt the cleanup
            raise SystemExit(_SIGNAL_EXIT_OFFSET + number)

    for number in signals:
        signal.signal(number, raise_exit)
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the interpreter flushes standard output again at exit
        raise SystemExit(_SIGNAL_EXIT_OFFSET + signal.SIGPIPE) from None
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
