"""Mutual exclusion in a directory without `flock`.

Each contender creates a lease file with a unique name, then lists the directory, and withdraws if another lease is
live. Since names are never reused, an expired lease can be deleted without a race.
"""

import hashlib
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

LEASE_TIMEOUT_SECONDS = 60
_HEARTBEAT_SECONDS = 5
_LEASE_NAME = re.compile(r"writer\.(?P<host>[0-9a-f]+)-(?P<pid>\d{1,9})-(?P<start_time>\d*)-[0-9a-f]+\.lease")


def is_lease_file(path: Path) -> bool:
    return _LEASE_NAME.fullmatch(path.name) is not None


def has_live_lease(directory: Path) -> bool:
    return any(map(_is_live, _list_leases(directory)))


class Lease:
    def __init__(self, directory: Path) -> None:
        pid = os.getpid()
        self._path = directory / f"writer.{_get_host_id()}-{pid}-{_read_start_time(pid)}-{uuid4().hex[:8]}.lease"
        self._released = threading.Event()

    def try_acquire(self, mode: int) -> bool:
        """Return whether the lease is now held. Its file gets `mode`."""
        self._path.touch(mode, exist_ok=False)
        for other in _list_leases(self._path.parent):
            if other == self._path:
                continue
            if _is_live(other):
                self.release_lease()
                return False
            other.unlink(missing_ok=True)
        threading.Thread(target=self._run_heartbeat, name="lease-heartbeat", daemon=True).start()
        return True

    def release_lease(self) -> None:
        self._released.set()
        self._path.unlink(missing_ok=True)

    def _run_heartbeat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._path)


def _list_leases(directory: Path) -> list[Path]:
    return list(filter(is_lease_file, directory.glob("writer.*.lease")))


def _is_live(lease: Path) -> bool:
    """Return whether `lease` is held: by a live pid on this host, or else renewed within the timeout."""
    holder = _LEASE_NAME.fullmatch(lease.name)
    if holder and holder["host"] == _get_host_id():
        try:
            os.kill(int(holder["pid"]), 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass  # another user's process, which /proc may hide
        else:
            if holder["start_time"]:
                return _read_start_time(int(holder["pid"])) == holder["start_time"]
    try:
        return time.time() - lease.stat().st_mtime < LEASE_TIMEOUT_SECONDS
    except FileNotFoundError:
        return False


def _get_host_id() -> str:
    """Identify the scope in which pids are valid: the host, its boot and the pid namespace."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


def _read_start_time(pid: int) -> str:
    """Return the start time in clock ticks, which detects pid reuse. It is "" for a zombie, and without /proc."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if fields[0] == b"Z" else fields[19].decode()
