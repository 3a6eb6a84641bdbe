"""This process as Ray's driver: connecting so that it outlives Ray, and disconnecting from a Ray that has died."""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import ray

from tune_titanic.execution import ray_compat
from tune_titanic.tuning.supervisor import TuneThread

_SHUTDOWN_TIMEOUT_SECONDS = 2.5
_UNWIND_TIMEOUT_SECONDS = 2.0
"""Tune calls `ray.wait` for up to a second at a time, and a shutdown during that call crashes the process."""


def init_ray(address: str, **options: Any) -> Any:
    """Connect to Ray, without its log output and signal handlers. The process survives the loss of Ray's servers."""
    _register_fork_handler()
    return ray_compat.init_driver(address, **options)


@cache
def _register_fork_handler() -> None:
    os.register_at_fork(after_in_child=ray_compat.detach_forked_child)


def shutdown_ray(*, dead: bool = False) -> None:
    """Terminate Tune's remaining threads and call `ray.shutdown`, with a timeout if Ray is `dead`."""
    # Otherwise a late call from Tune would auto-start a Ray that is not restricted to loopback.
    with ray_compat.disable_auto_init():
        for thread in threading.enumerate():
            if isinstance(thread, TuneThread) and not thread.is_abandoned:
                _terminate_thread(thread)
        if dead:
            shutdown_thread = threading.Thread(target=_shutdown_dead_ray, name="disconnect", daemon=True)
            shutdown_thread.start()
            shutdown_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        else:
            ray.shutdown()


def _terminate_thread(thread: TuneThread) -> None:
    """Raise `SystemExit` in `thread`. If it is blocked in Ray, it exits on return, before it can use a new Ray."""
    thread.is_abandoned = True
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    thread.join(_UNWIND_TIMEOUT_SECONDS)


def _shutdown_dead_ray() -> None:
    with suppress(Exception):
        ray.shutdown()
