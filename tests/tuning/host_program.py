"""A user's program that searches from threads and forks. `test_host_process.py` runs it and reads its JSON output."""

import faulthandler
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SPACE = {"parameters": {"epochs": 2, "width": {"low": 4, "high": 9, "step": 4}}}
IMPORT_FILTER_PACKAGES = ("numba", "numpy", "pandas", "ray", "requests", "scipy", "sklearn", "urllib3")
"""Importing one of these adds filters for its own warning categories."""


def capture_state():
    def is_import_filter(entry):
        return entry[2].__module__.partition(".")[0] in IMPORT_FILTER_PACKAGES

    status = Path("/proc/self/status")
    state = {
        "environment": sorted(os.environ.items()),
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "native signal handlers": [
            int(line.split()[1], 16) & (2**31 - 1)  # glibc takes a real-time signal when the first thread starts
            for line in (status.read_text().splitlines() if status.exists() else [])
            if line.startswith(("SigBlk", "SigIgn", "SigCgt"))
        ],
        "hooks": [sys.excepthook, threading.excepthook, warnings.showwarning, logging.getLogRecordFactory()],
        "faulthandler": faulthandler.is_enabled(),
        "loggers": [(logger.level, logger.filters) for logger in map(logging.getLogger, ("", "ray", "optuna"))],
        "root handlers": logging.root.handlers,
        "warning filters": [entry for entry in warnings.filters if not is_import_filter(entry)],
        "random": hash(random.getstate()),
        "numpy random": [np.random.get_state()[1].tolist(), np.random.get_state()[2]],
        "numpy errors": np.geterr(),
        "sys.path": sys.path,
        "streams": [sys.stdout, sys.stderr],
        "working directory": Path.cwd(),
    }
    return {name: repr(value) for name, value in state.items()}


def list_changes(expected):
    return {name: [expected[name], value] for name, value in capture_state().items() if value != expected[name]}


def run_search(name, **options):
    import tune_titanic

    values = np.random.default_rng(0).normal(size=(100, 2))
    table = {"x": values[:, 0], "y": values.sum(axis=1)}
    return tune_titanic.search(table, "y", space=SPACE, trials=1, cpus=1, out=name, quiet=True, **options)


def get_session_name():
    import ray

    return ray.get_runtime_context().get_session_name()


def search_in_thread(name):
    return [*run_search(name).trials.state, get_session_name()]


def write_search_error():
    try:
        run_search("child")
    except Exception as error:
        Path("child-error").write_text(f"{type(error).__name__}: {error}")


def search_after_waiting():
    """Wait for the lock for longer than the time budget. The space does not adapt, so it gets no extra time."""
    from tune_titanic.execution import ray_lock

    class SkippingClock:
        """Reports a wait of 1,000 seconds that ended just now."""

        def __init__(self):
            self.has_waited = threading.Event()

        def monotonic(self):
            offset = 0 if self.has_waited.is_set() else 1000
            self.has_waited.set()
            return time.monotonic() - offset

    ray_lock.time = clock = SkippingClock()
    with ThreadPoolExecutor(1) as executor:
        with ray_lock.RAY_LOCK.acquire():
            future = executor.submit(run_search, "waiting", time=500, started=time.monotonic() - 1000)
            clock.has_waited.wait(60)
        states = list(future.result().trials.state)
    ray_lock.time = time
    return states


def main():
    import optuna

    optuna.logging.set_verbosity(logging.DEBUG)
    logging.getLogger("ray").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *arguments: None)
    results, initial_state = {}, capture_state()
    from tune_titanic import search  # noqa: F401

    results["changes by import"] = list_changes(initial_state)
    with ThreadPoolExecutor(2) as executor:  # Ray starts in a thread, which then ends
        results["threads"] = list(executor.map(search_in_thread, ["thread-1", "thread-2"]))
    results["changes by threads"] = list_changes(initial_state)
    results["after waiting"] = search_after_waiting()

    child = multiprocessing.get_context("fork").Process(target=write_search_error)
    child.start()
    child.join(60)
    child.kill()
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        sys.exit(7)  # unlike `multiprocessing`, this runs the exit handlers and finalizers
    results["child exit codes"] = [child.exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]
    results["child error"] = Path("child-error").read_text()
    results["after forks"] = search_in_thread("after-forks")
    results["worker count"] = len({run_search("reused").trials.worker[0], run_search("reused-2").trials.worker[0]})
    results["changes by main thread"] = list_changes(initial_state)

    import ray

    results["runtime_env"] = dict(ray.get_runtime_context().runtime_env)
    print(json.dumps(results))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    main()
