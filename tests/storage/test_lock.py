"""The writer lock, with and without `flock`."""

import errno
import fcntl
import os
import subprocess
import sys
import time

import pytest

from tests.helpers import wait_until
from tune_titanic import UserError
from tune_titanic.storage import lease, lock
from tune_titanic.storage.directory import RunDirectory

HOLDER_SCRIPT = """
import errno, fcntl, pathlib, sys
from tune_titanic.storage.lock import WriterLock

def raise_unsupported(*arguments):
    raise OSError(errno.ENOSYS, "unsupported")

fcntl.flock = raise_unsupported
with WriterLock(pathlib.Path(sys.argv[1], "writer.lock")).acquire_lock():
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True, params=["flock", "ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def _select_file_system(request, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(getattr(errno, request.param), "unsupported")

    monkeypatch.setattr(lock, "_ACQUIRE_TIMEOUT_SECONDS", 0)
    if request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", raise_unsupported)


def assert_locked(path):
    assert RunDirectory(path).is_being_written()
    with pytest.raises(UserError, match="Another process is writing"), RunDirectory(path).lock_for_writing():
        pass


def test_lock_admits_one_writer(tmp_path):
    run_directory = RunDirectory(tmp_path)
    for _ in range(2):
        with run_directory.lock_for_creation(), run_directory.lock_for_writing():
            assert not run_directory.is_being_written()
            assert_locked(tmp_path)
        assert not RunDirectory(tmp_path).is_being_written()
    assert [path.name for path in tmp_path.iterdir()] == ["writer.lock"]


def test_lease_of_killed_process_expires_at_once(tmp_path):
    command = [sys.executable, "-c", HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert_locked(tmp_path)
        holder.kill()
    assert not RunDirectory(tmp_path).is_being_written()
    with RunDirectory(tmp_path).lock_for_creation():
        assert_locked(tmp_path)


def test_lease_of_another_host_expires_without_heartbeat(tmp_path):
    (path := tmp_path / "writer.abc-1-1-0.lease").touch()
    assert_locked(tmp_path)
    os.utime(path, (0, time.time() - lease.LEASE_TIMEOUT_SECONDS - 1))
    with RunDirectory(tmp_path).lock_for_writing():
        assert_locked(tmp_path)


def test_heartbeat_renews_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_SECONDS", 0.01)
    held_lease = lease.Lease(tmp_path)
    assert held_lease.try_acquire(0o600)
    (path,) = tmp_path.iterdir()
    os.utime(path, (0, 0))
    wait_until(lambda: path.stat().st_mtime > 0, seconds=5)
    held_lease.release_lease()
    assert not path.exists()
