"""Completed trials survive signals, full disks and failures of the driver or of Ray."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

import tune_titanic
from tests.helpers import (
    ROOT,
    filter_running_processes,
    read_trial_records,
    read_trials_csv,
    run_cli,
    start_cli,
    wait_until,
)
from tune_titanic import UserError
from tune_titanic.datasets import titanic
from tune_titanic.exceptions import SearchStopped
from tune_titanic.storage.migration import FORMAT_VERSION


@pytest.fixture
def start_search(tmp_path):
    """Start a search with no time limit, wait for two new trials, and return its process and its descendants."""
    processes = []

    def start_process(*arguments, **options):
        initial_count = len(read_trial_records(tmp_path / "run", "complete"))
        processes.append(start_cli(*arguments, "--time", "inf", **options))
        wait_until(lambda: len(read_trial_records(tmp_path / "run", "complete")) >= initial_count + 2)
        return processes[-1], processes[-1].children(recursive=True)

    yield start_process
    for process in filter_running_processes(processes):
        process.kill()


@pytest.mark.parametrize(
    ("signal_number", "send_signal"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGTERM, os.killpg)],
)
@pytest.mark.usefixtures("default_sigint")
def test_signal_ends_search_with_ensemble(signal_number, send_signal, start_search, tmp_path):
    search, children = start_search("search", "--out", tmp_path / "run")
    send_signal(search.pid, signal_number)
    stdout, stderr = search.communicate(timeout=60)
    assert (search.returncode, "Ensemble:" in stdout, "Traceback" in stderr) == (0, True, False), stderr
    assert tune_titanic.Run(tmp_path / "run").scores
    assert '"state":"running"' not in (tmp_path / "run/study.log").read_text().splitlines()[-2]
    wait_until(lambda: not filter_running_processes(children), 60)


def test_running_search_has_current_results_and_one_writer(start_search, tmp_path):
    run = tmp_path / "run"
    start_search("search", "--out", run)
    wait_until((run / "submission.csv").exists)
    assert len(pd.read_csv(run / "submission.csv")) == len(tune_titanic.load(run).predict(titanic.TEST_PATH)) == 418
    assert "running" in set(read_trials_csv(run).state)
    for command in (["resume", run], ["ensemble", run]):
        assert "Another process is writing" in run_cli(*command, status=1).stderr
    assert "already exists" in run_cli("search", "--out", run, status=1).stderr


def test_completed_trials_survive_sigkill(start_search, tmp_path, quick_space):
    run, command = tmp_path / "run", ["search", "--space", quick_space, "--out", tmp_path / "run"]
    for delay in np.random.default_rng(0).uniform(0, 1, 3):
        search, children = start_search(*command)
        time.sleep(delay)
        completed_records = read_trial_records(run, "complete")
        search.kill()
        search.wait()
        wait_until(lambda: not filter_running_processes(children), 60)  # noqa: B023
        assert all(record in read_trial_records(run) for record in completed_records)
        assert not read_trial_records(run, "running")
        assert tune_titanic.Run(run).ensemble().members
        command = ["resume", run]


def test_full_run_disk_leaves_resumable_run(tmp_path, quick_space, mounted):
    mount_point, saved_run = tmp_path / "small", tmp_path / "kept"
    mount_point.mkdir()
    process = run_cli(
        "search",
        "--space",
        quick_space,
        "--time",
        200,
        "--out",
        mount_point / "run",
        prefix=mounted(
            f"mount -t tmpfs -o size=1m none {mount_point}", afterwards=f"cp -r {mount_point}/run {saved_run}"
        ),
        status=1,
    )
    assert f"No space left on device: {mount_point}/run/" in process.stderr
    assert f"tune-titanic resume {mount_point}/run" in process.stderr
    run = tune_titanic.Run(saved_run)
    trial_count = len(run.trials)
    assert len(run.ensemble(cutoff=1).members) == len(read_trial_records(saved_run, "complete")) > 1
    assert len(run.resume(trials=2, quiet=True).trials) == trial_count + 2


def test_full_temporary_disk_ends_search_with_report(tmp_path, quick_space, mounted):
    """Tune creates a directory for each trial under `TMPDIR`."""
    prefix = mounted("mount -t tmpfs -o size=2m none /mnt")
    options = ["--space", quick_space, "--time", 100, "--cutoff", 1, "--out", tmp_path / "run"]
    search = start_cli("search", *options, prefix=prefix, env=os.environ | {"TMPDIR": "/mnt"})
    wait_until(lambda: read_trial_records(tmp_path / "run", "complete") or search.poll() is not None)
    subprocess.run(["dd", "if=/dev/zero", f"of=/proc/{search.pid}/root/mnt/filler", "count=8192"], capture_output=True)
    stderr = search.communicate(timeout=90)[1]
    assert (search.returncode, "Traceback" in stderr) == (1, False), stderr
    assert "No space left on device for Ray's temporary directory /mnt/" in stderr.splitlines()[-1]
    assert (tmp_path / "run/report.html").exists()


def test_no_process_survives_sigkill_under_subreaper(tmp_path):
    subreaper_code = """
import ctypes, subprocess, sys
PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1) == 0
subprocess.call(sys.argv[1:])
sys.stdin.read()
"""
    (tmp_path / "long.toml").write_text("[early_stopping]\nrungs = 0\n[parameters]\nepochs = 1e9\n")
    options = ["--space", tmp_path / "long.toml", "--time", "inf", "--out", tmp_path / "run"]
    ancestor = start_cli("search", *options, prefix=[sys.executable, "-c", subreaper_code], stdin=subprocess.PIPE)
    try:
        wait_until(lambda: any("train" in " ".join(worker.cmdline()) for worker in find_workers(ancestor)))
        ancestor.children()[0].kill()
        wait_until(lambda: not filter_running_processes(ancestor.children(recursive=True)), 30)
    finally:
        for process in filter_running_processes([*ancestor.children(recursive=True), ancestor]):
            process.kill()


def find_descendants(parent, prefix):
    matches = []
    for process in filter_running_processes(parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            matches += [process] if process.name().startswith(prefix) else []
    return matches


def find_workers(parent):
    return find_descendants(parent, "ray::Resource")


def test_cli_reports_ray_failure_and_keeps_results(start_search, tmp_path):
    search, children = start_search("search", "--out", tmp_path / "run")
    find_descendants(search, "gcs_server")[0].kill()
    stdout, stderr = search.communicate(timeout=45)
    assert (search.returncode, stderr.count("\n"), "Ensemble:" in stdout, "raylet" in stdout) == (1, 1, True, False), (
        stdout + stderr
    )
    assert "Ray died" in stderr
    assert f"tune-titanic resume {tmp_path / 'run'}" in stderr
    assert (tmp_path / "run/report.html").exists()
    wait_until(lambda: not filter_running_processes(children), 60)


def test_python_process_survives_ray_failure_and_resumes(tmp_path, quick_space):
    code = f"""
import psutil, threading, tune_titanic
from pathlib import Path
from tests.helpers import read_trial_records, wait_until

def kill_server(name, run):
    wait_until(lambda: read_trial_records(Path(run), "complete"))
    next(child for child in psutil.Process().children() if child.name() == name).kill()

for name in ("raylet", "gcs_server"):
    threading.Thread(target=kill_server, args=[name, name]).start()
    try:
        tune_titanic.search(space={str(quick_space)!r}, time=float("inf"), cutoff=1, out=name, quiet=True)
    except tune_titanic.UserError as error:
        print(name in str(error).partition("no longer")[0], bool(tune_titanic.Run(name).scores))
trial_count = len(read_trial_records(Path(name)))
print(len(tune_titanic.resume(name, trials=2, quiet=True).trials) - trial_count)
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=180
    )
    assert (process.stdout.split(), process.stderr, process.returncode) == (["True"] * 4 + ["2"], "", 0)


def test_killed_workers_are_reported_as_out_of_memory(tmp_path):
    """The kernel's OOM killer sends the same signal."""
    (tmp_path / "long.toml").write_text("[early_stopping]\nrungs = 0\n[parameters]\nepochs = 1e9\n")
    search = start_cli(
        "search", "--space", tmp_path / "long.toml", "--trials", 1, "--cpus", 1, "--out", tmp_path / "run"
    )

    def kill_workers():
        with suppress(psutil.NoSuchProcess):
            for worker in find_workers(search):
                worker.kill()
        return search.poll() is not None

    try:
        wait_until(kill_workers)
    finally:
        for process in filter_running_processes([search]):
            process.kill()
    stdout, stderr = search.communicate()
    assert (search.returncode, stderr.count("\n"), "raylet" in stdout) == (1, 1, False), stdout + stderr
    assert "out of memory" in stderr
    assert "more time" not in stderr


@pytest.mark.parametrize(("epochs", "signal_number"), [(1, signal.SIGINT), (1e9, signal.SIGTERM)])
@pytest.mark.usefixtures("default_sigint")
def test_stop_signal_is_reported_to_python_caller(epochs, signal_number, tmp_path):
    def send_signal():
        wait_until(lambda: read_trial_records(tmp_path / "run", "complete" if epochs == 1 else "running"))
        os.kill(os.getpid(), signal_number)

    (tmp_path / "space.toml").write_text(f"[parameters]\nepochs = {epochs}\n")
    threading.Thread(target=send_signal, daemon=True).start()
    options = {"space": tmp_path / "space.toml", "time": 100, "cutoff": 1, "out": tmp_path / "run", "quiet": True}
    if epochs == 1:
        run = tune_titanic.search(**options)
        assert (run.stopped_by, run.resume(trials=1, quiet=True).stopped_by) == (signal_number, None)
    else:
        with pytest.raises(SearchStopped, match="No trial completed") as caught:
            tune_titanic.search(**options)
        assert caught.value.signal == signal_number


def test_newer_or_corrupt_run_is_rejected(titanic_run, copy_of):
    manifest = copy_of(titanic_run).directory.manifest
    manifest.write_text(manifest.read_text().replace(f'"format": {FORMAT_VERSION}', '"format": 99'))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        tune_titanic.Run(manifest.parent)
    manifest.write_text("{")
    with pytest.raises(UserError, match="damaged"):
        tune_titanic.Run(manifest.parent)
