"""Exclusive use of Ray within a process. Ray has one connection per process, and Tune is not thread-safe."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tune_titanic.exceptions import UserError
from tune_titanic.execution.process_state import preserve_process_state


class RayLock:
    """A reentrant lock, which records how long each thread waited for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owner_pid: int | None = None
        self._thread_state = threading.local()

    def check_not_forked(self) -> None:
        """Raise `UserError` if this process inherited Ray's state, whose threads do not survive `fork`."""
        is_forked = self._owner_pid not in (None, os.getpid())
        if self._owner_pid is None and "ray" in sys.modules:
            from tune_titanic.execution import ray_compat

            is_forked = ray_compat.is_connection_inherited()
        if is_forked:
            raise UserError(
                "This process was forked from one that has used Ray, and Ray does not work after a fork. "
                'Use the "spawn" start method, as in multiprocessing.get_context("spawn").'
            )

    @contextmanager
    def acquire(self, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold the lock and import Ray. The global state that Ray changes in the block is restored after it."""
        self.check_not_forked()
        self._owner_pid = os.getpid()
        if not self._lock.acquire(blocking=False):
            start = time.monotonic()
            on_wait()
            self._lock.acquire()
            vars(self._thread_state).setdefault("waits", []).append((start, time.monotonic() - start))
        try:
            with preserve_process_state():
                yield
        finally:
            self._lock.release()

    def pop_wait_seconds(self, since: float) -> float:
        """Return how long this thread has waited for the lock after `since`, a value of `time.monotonic()`."""
        return sum(seconds for start, seconds in vars(self._thread_state).pop("waits", []) if start >= since)


RAY_LOCK = RayLock()
