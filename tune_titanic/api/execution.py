"""Executing a new or resumed search on a run's directory, and writing its results."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import isinf
from signal import Signals

from tune_titanic.api.reporting import FailureLogger
from tune_titanic.api.results import create_publisher, write_results
from tune_titanic.ensemble.manifest import EnsembleManifest, NoEnsembleError
from tune_titanic.ensemble.publisher import EnsemblePublisher
from tune_titanic.exceptions import SearchStopped, UserError, describe_resource_exhaustion, translate_resource_errors
from tune_titanic.execution.ray_lock import RAY_LOCK
from tune_titanic.execution.workers import WorkerOptions
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.stop_signals import StopSignalHandler
from tune_titanic.tuning.supervisor import SearchOutcome
from tune_titanic.visualization.console import Console
from tune_titanic.visualization.output_stream import flush_or_discard


def execute_search(
    directory: RunDirectory,
    workers: WorkerOptions,
    budget: Budget,
    console: Console,
    create_run: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Signals | None:
    """Run the search, and return the signal that ended it, or None.

    For a resumed run, `directory` holds the lock. `create_run` writes and locks a new run once workers exist.
    The searches of a process run one at a time, and `budget` excludes the wait.
    """
    message = "Waiting for another search of this process to end. The wait does not count towards `time`."
    try:
        with RAY_LOCK.acquire(on_wait=lambda: console.log(message)):
            budget.start_time += RAY_LOCK.pop_wait_seconds(since=budget.start_time)
            return _run_search(directory, workers, budget, console, create_run)
    finally:
        flush_or_discard(sys.stderr)  # `warnings` ignores a failed write, but leaves its text in the buffer


def _run_search(
    directory: RunDirectory,
    workers: WorkerOptions,
    budget: Budget,
    console: Console,
    create_run: Callable[[], AbstractContextManager[None]],
) -> Signals | None:
    from tune_titanic.execution.session import open_session

    stop_handler = StopSignalHandler()
    try:
        with (
            translate_resource_errors(directory.path),
            open_session(workers, budget, stop_handler, console.log) as run_trials,
            create_run(),
        ):
            tables = StoredTables(directory)
            publisher = create_publisher(directory, tables, directory.settings)
            console.log(f"Run: {directory}")
            failure_logger = FailureLogger(directory.load_records())
            with console.track_progress(budget, tables.dataset.task) as show_progress:

                def report_progress(records: list[TrialRecord], manifest: EnsembleManifest | None) -> None:
                    failure_logger.log_new_failures(records)
                    show_progress(records, manifest)

                outcome = run_trials(directory, tables.dataset, publisher, report_progress)
            failure_logger.log_new_failures(outcome.records)
            has_unlimited_time = isinf(budget.seconds) and not stop_handler.signal
            if failure_reason := _finalize_run(directory, tables, publisher, outcome, console, has_unlimited_time):
                command = f"tune-titanic resume {directory}" + (
                    f" --address {workers.address}" if workers.address else ""
                )
                raise UserError(f"{failure_reason} The trials are kept. Continue with: {command}")
    except UserError as error:
        if stop_handler.signal:
            raise SearchStopped(str(error), stop_handler.signal) from error
        raise
    return stop_handler.signal


def _finalize_run(
    directory: RunDirectory,
    tables: StoredTables,
    publisher: EnsemblePublisher,
    outcome: SearchOutcome,
    console: Console,
    has_unlimited_time: bool,
) -> str | None:
    """Write the results if possible. Return the root cause of a failure rather than its consequences, or None."""
    try:
        write_results(directory, tables, publisher, outcome.records, allow_retraining=has_unlimited_time)
    except (NoEnsembleError, OSError, MemoryError) as error:
        if failure_reason := outcome.abort_reason or describe_resource_exhaustion(error, directory.path):
            return failure_reason
        raise
    console.print_search_result(directory, tables, outcome.records)
    return outcome.abort_reason
