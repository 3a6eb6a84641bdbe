"""The lock that admits one writer to a run: `flock`, or a lease on a file system that lacks it."""

import errno
import fcntl
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tune_titanic.exceptions import UserError
from tune_titanic.storage.lease import Lease, has_live_lease

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_CONTENTION_ERRNOS = (errno.EAGAIN, errno.EACCES)
_ACQUIRE_TIMEOUT_SECONDS = 1.0
"""A reader holds a shared lock for an instant, to test for a writer."""


class WriterLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_held = False

    @contextmanager
    def acquire_lock(self, umask: int = 0) -> Iterator[None]:
        """Hold the lock, reentrantly, or raise `UserError`. Files that are created for it lack the bits `umask`."""
        if self._is_held:
            yield
            return
        mode, deadline = 0o666 & ~umask, time.monotonic() + _ACQUIRE_TIMEOUT_SECONDS
        with ExitStack() as cleanup:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
            cleanup.callback(os.close, descriptor)
            while not self._try_acquire(descriptor, mode, cleanup):
                if time.monotonic() > deadline:
                    raise UserError(f"Another process is writing to {self.path.parent}. Wait for it, or stop it first.")
                time.sleep(random.SystemRandom().uniform(0.02, 0.1))  # jitter separates two contenders for a lease
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False

    def is_held_by_other(self) -> bool:
        """Return whether another object or process holds the lock. The test writes nothing."""
        if self._is_held:
            return False
        with suppress(OSError), self.path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _CONTENTION_ERRNOS:
                    return True
        return has_live_lease(self.path.parent)

    def _try_acquire(self, descriptor: int, mode: int, cleanup: ExitStack) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _CONTENTION_ERRNOS:
                return False
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            lease = Lease(self.path.parent)
            cleanup.callback(lease.release_lease)
            return lease.try_acquire(mode)
        cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may still have the descriptor
        return not has_live_lease(self.path.parent)  # of a host that mounts the directory without flock
