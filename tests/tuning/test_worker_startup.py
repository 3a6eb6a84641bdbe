"""Workers that Ray has placed, but that start slowly or never."""

import os
import time

import pytest

from tests.helpers import ROOT, make_customer_table, run_cli
from tune_titanic import UserError
from tune_titanic.execution import session, tune_loop
from tune_titanic.execution.local import LOCAL_RAY
from tune_titanic.tuning import startup_timer
from tune_titanic.tuning.startup_timer import StartupTimer

SITE_CUSTOMIZATION = """
import sys, time
if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    time.sleep(600)
if "search" in sys.orig_argv:
    from tune_titanic.tuning import startup_timer
    startup_timer._GRACE_SECONDS = 0.2
"""


@pytest.fixture
def search_with_runner(search, monkeypatch):
    """Search on new workers of the class `runner`, with `timeouts` in place of the constants of `startup_timer`."""

    def run_search(runner, timeouts, **options):
        if LOCAL_RAY.idle_actors:
            LOCAL_RAY.stop_node()
        monkeypatch.setattr(session, "_SMALL_TABLE_BYTES", 0)  # keeps no worker for later tests
        monkeypatch.setattr(tune_loop, "TrialRunner", runner)
        monkeypatch.setattr(startup_timer, "_MAX_SLOWDOWN", 1.0)
        for name, seconds in timeouts.items():
            monkeypatch.setattr(startup_timer, name, seconds)
        return search(make_customer_table(100), "plan", space={"adapt": True, "parameters": {"epochs": 2}}, **options)

    return run_search


def test_worker_process_that_never_starts_ends_timed_search(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZATION)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    process = run_cli("search", "--time", 1, "--space", "tabular", "--out", tmp_path / "run", env=variables, status=1)
    assert "got no worker in its time: Ray placed a worker, but it did not become ready" in process.stderr


def test_worker_that_never_starts_ends_untimed_search(search_with_runner):
    class HangingRunner(tune_loop.TrialRunner):
        def setup(self, config):
            time.sleep(3600)

    with pytest.raises(UserError, match="The search stopped: Ray placed a worker, but it did not become ready"):
        search_with_runner(HangingRunner, {"_LOCAL_TIMEOUT_SECONDS": 0.5}, trials=1)


def test_slow_kernel_compilation_still_gets_one_trial(search_with_runner, monkeypatch):
    class CompilingRunner(tune_loop.TrialRunner):
        def _initialize_worker(self, request):
            time.sleep(2.5)
            return super()._initialize_worker(request)

    advance, initializing_updates = StartupTimer.advance_timer, []

    def advance_without_grace_once_started(timer, now, *, is_initializing):
        if is_initializing:
            initializing_updates.append(now)
            monkeypatch.setattr(startup_timer, "_GRACE_SECONDS", 0)
        advance(timer, now, is_initializing=is_initializing)

    monkeypatch.setattr(StartupTimer, "advance_timer", advance_without_grace_once_started)
    run = search_with_runner(CompilingRunner, {"_GRACE_SECONDS": 120}, time=0.1, cpus=1)
    assert initializing_updates
    assert run.trials.state.tolist() == ["complete"]


@pytest.mark.parametrize(
    ("load_per_core", "interval", "is_initializing", "is_local", "expected"),
    [
        (0, 1, False, True, (31, 121)),
        (0, 1, False, False, (31, 601)),
        (0, 1, True, True, (601, 601)),
        (2, 1, False, True, (61, 241)),
        (100, 1, False, True, (121, 481)),
        (0, 3600, False, True, (7, 25)),  # a suspended process
    ],
)
def test_update_counts_until_overdue_and_expired(
    monkeypatch, load_per_core, interval, is_initializing, is_local, expected
):
    monkeypatch.setattr(os, "getloadavg", lambda: [load_per_core * os.cpu_count()] * 3)
    timer, states = StartupTimer(is_local=is_local), []
    for index in range(700):
        timer.advance_timer(index * interval, is_initializing=is_initializing)
        states.append((timer.is_overdue, timer.has_expired))
    assert tuple(column.index(True) for column in zip(*states, strict=True)) == expected
