"""Detecting workers that Ray has placed, but that never become ready."""

import os

STARTUP_TIMEOUT = "Ray placed a worker, but it did not become ready"
"""The prefix of `StartupTimer.get_message()`."""
_GRACE_SECONDS = 30.0
"""How long a worker's process may take to start, even beyond the time budget. It normally takes 2 seconds."""
_LOCAL_TIMEOUT_SECONDS = 120.0
_CLUSTER_TIMEOUT_SECONDS = 600.0
"""A cluster may first install a runtime environment, for which this is Ray's own timeout."""
_INITIALIZATION_TIMEOUT_SECONDS = 600.0
"""For a process that has started, and may be compiling the kernel or validating a GPU."""
_MAX_SLOWDOWN = 4.0
_MAX_INTERVAL_SECONDS = 5.0
"""A longer interval between two updates means that this process was suspended."""


class StartupTimer:
    """Measures how long a search has had placed workers and no ready one. It runs slower on an overloaded machine."""

    def __init__(self, *, is_local: bool) -> None:
        self._timeout = _LOCAL_TIMEOUT_SECONDS if is_local else _CLUSTER_TIMEOUT_SECONDS
        self._is_local = is_local
        self._seconds = self._scaled_seconds = 0.0
        self._updated_at: float | None = None
        self._is_initializing = False

    def reset_timer(self) -> None:
        self._seconds = self._scaled_seconds = 0.0
        self._updated_at = None

    def pause_timer(self) -> None:
        self._updated_at = None

    def advance_timer(self, now: float, *, is_initializing: bool) -> None:
        """`is_initializing` is whether the process of any worker has started."""
        interval = 0.0 if self._updated_at is None else min(now - self._updated_at, _MAX_INTERVAL_SECONDS)
        self._seconds += interval
        self._scaled_seconds += interval / _get_slowdown()
        self._updated_at, self._is_initializing = now, is_initializing

    @property
    def is_overdue(self) -> bool:
        """Whether the search should no longer wait beyond its time budget."""
        return self.has_expired or (not self._is_initializing and self._scaled_seconds > _GRACE_SECONDS)

    @property
    def has_expired(self) -> bool:
        """Whether the search should end, whatever its budget."""
        return self._scaled_seconds > (_INITIALIZATION_TIMEOUT_SECONDS if self._is_initializing else self._timeout)

    def get_message(self) -> str:
        hint = (
            "Check that a new Python process can import ray and tune_titanic, and that memory is free"
            if self._is_local
            else "Check the worker and runtime environment logs of the cluster"
        )
        return f"{STARTUP_TIMEOUT} in {self._seconds:.0f} s. {hint}"


def _get_slowdown() -> float:
    """Return the number of runnable processes per core, within `[1, _MAX_SLOWDOWN]`."""
    try:
        return min(max(os.getloadavg()[0] / (os.cpu_count() or 1), 1.0), _MAX_SLOWDOWN)
    except OSError:
        return 1.0
