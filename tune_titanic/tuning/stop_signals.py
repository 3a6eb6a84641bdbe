"""The signals that end a search with its results."""

import signal
import threading
import time
from signal import Signals
from types import FrameType
from typing import Any

_REPEAT_INTERVAL_SECONDS = 1.0
"""A SIGINT this soon after the first signal is a duplicate, for example from a wrapper that forwards it."""


class StopSignalHandler:
    """In its block, SIGINT, SIGTERM and SIGHUP are recorded instead of ending the process. A second SIGINT raises.

    An ignored signal stays ignored, and a program's own SIGHUP handler stays installed.
    """

    def __init__(self) -> None:
        self.signal: Signals | None = None
        """The first signal received."""
        self._received_at = 0.0
        self._original_handlers: dict[Signals, Any] = {}

    def __enter__(self) -> "StopSignalHandler":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                handler = signal.getsignal(number)  # None if it was not installed from Python
                if handler == signal.SIG_DFL or (callable(handler) and number != signal.SIGHUP):
                    self._original_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._original_handlers.items():
            signal.signal(number, handler)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._received_at = Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_INTERVAL_SECONDS:
            raise KeyboardInterrupt
