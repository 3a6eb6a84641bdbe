"""A search whose terminal or pipe is closed, or that starts with ignored signals."""

import io
import os
import pty
import signal
import subprocess
import sys

import pytest

import tune_titanic
from tests.helpers import COMMAND, read_trial_records, wait_until
from tune_titanic.tuning.stop_signals import StopSignalHandler
from tune_titanic.visualization.console import Console

LAUNCHER = """
import fcntl, os, signal, sys, termios
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, getattr(signal, sys.argv[1]))
if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.environ.pop("PYTHONUNBUFFERED", None)
os.execv(sys.argv[2], sys.argv[2:])
"""
WARNING_COMMAND = """
import warnings
from tune_titanic.cli import app as cli
warnings.warn("This stays in the buffer of a closed stderr.")
cli.main()
"""


@pytest.fixture
def start_search(tmp_path, quick_space):
    """Start an endless search with `disposition` for SIGINT and SIGHUP, and wait until a trial has completed."""
    processes = []

    def start_process(disposition, command, **streams):
        options = ["--space", quick_space, "--time", "inf", "--cpus", "1", "--cutoff", "1", "--out", tmp_path / "run"]
        arguments = [sys.executable, "-c", LAUNCHER, disposition, *command, "search", *options]
        processes.append(process := subprocess.Popen(arguments, start_new_session=True, **streams))
        wait_until(lambda: read_trial_records(tmp_path / "run", "complete") or process.poll() is not None)
        return process

    yield start_process
    for process in processes:
        process.kill()


def assert_results_are_final(run_directory):
    assert (run_directory / "report.html").exists()
    assert tune_titanic.Run(run_directory).scores


def test_closed_terminal_ends_search_with_ensemble_and_report(start_search, tmp_path):
    controller, terminal = pty.openpty()
    os.set_blocking(terminal, False)  # nothing reads the output, so a full buffer must not block the search
    process = start_search("SIG_DFL", COMMAND, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    os.close(controller)
    assert process.wait(120) == 0
    assert_results_are_final(tmp_path / "run")


def test_closed_pipe_and_ignored_signals_do_not_end_search(start_search, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", WARNING_COMMAND]
    process = start_search("SIG_IGN", command, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer)
    os.close(writer)
    for number in (signal.SIGINT, signal.SIGHUP):
        os.killpg(process.pid, number)
    trial_count = len(read_trial_records(tmp_path / "run"))
    wait_until(lambda: len(read_trial_records(tmp_path / "run")) > trial_count + 10 or process.poll() is not None)
    assert process.poll() is None
    process.terminate()
    assert process.wait(120) == 0
    assert_results_are_final(tmp_path / "run")


@pytest.mark.parametrize(
    ("number", "handler"),
    [(signal.SIGINT, signal.SIG_IGN), (signal.SIGTERM, signal.SIG_IGN), (signal.SIGHUP, lambda *arguments: None)],
)
def test_ignored_signal_and_custom_sighup_handler_are_kept(number, handler):
    original_handler = signal.signal(number, handler)
    try:
        with StopSignalHandler() as stop:
            signal.raise_signal(number)
            assert (signal.getsignal(number), stop.signal) == (handler, None)
    finally:
        signal.signal(number, original_handler)


def test_console_escapes_unencodable_text_and_survives_closed_stream(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    console = Console()
    console.log("R²")
    assert stream.buffer.getvalue() == b"R\\xb2\n"
    stream.close()
    console.log("dropped")
