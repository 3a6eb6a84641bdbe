"""Supervising a search: Tune runs in a thread, while the calling thread publishes results and handles signals."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tune_titanic.ensemble.manifest import EnsembleManifest, NoEnsembleError
from tune_titanic.ensemble.publisher import EnsemblePublisher
from tune_titanic.exceptions import describe_resource_exhaustion
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.tuning.coordinator import Coordinator
from tune_titanic.tuning.startup_timer import STARTUP_TIMEOUT
from tune_titanic.tuning.stop_signals import StopSignalHandler

ProgressCallback = Callable[[list[TrialRecord], EnsembleManifest | None], None]

MEMORY_ADVICE = "Free some memory, run fewer trials at once with `cpus`, or search smaller nets."
_POLL_INTERVAL_SECONDS = 0.05
_PROGRESS_INTERVAL_SECONDS = 0.5
_PUBLISH_INTERVAL_SECONDS = 2.0
_MAX_PUBLISH_TIME_FRACTION, _WORKER_COUNT_BOUNDS = 0.02, (2, 6)
"""The maximum fraction of the workers' time spent on publishing intermediate ensembles."""
_FINALIZATION_SECONDS = 1.0
"""Reserved for the estimate, the report, deleting unused parameters and stopping Ray."""
_MAX_RESERVED_FRACTION = 0.3
_PREDECESSOR_TIMEOUT_SECONDS = 30.0


class RayHealth(Protocol):
    failure: str | None

    def detect_failure(self) -> str | None:
        """Check Ray synchronously, whereas `failure` may be stale."""


class TuneThread(threading.Thread):
    def __init__(self, run_trials: Callable[[], None]) -> None:
        super().__init__(name="tune", daemon=True)
        self._run_trials = run_trials
        self.failure: BaseException | None = None
        self.is_abandoned = False
        self._predecessors = [thread for thread in threading.enumerate() if isinstance(thread, TuneThread)]

    @staticmethod
    def is_current_abandoned() -> bool:
        return isinstance(thread := threading.current_thread(), TuneThread) and thread.is_abandoned

    def run(self) -> None:
        try:
            while self._predecessors:  # an earlier search may still be releasing its workers
                if not (thread := self._predecessors.pop()).is_abandoned:
                    thread.join(_PREDECESSOR_TIMEOUT_SECONDS)
            self._run_trials()
        except BaseException as error:
            self.failure = error


@dataclass(frozen=True)
class SearchOutcome:
    records: list[TrialRecord]
    abort_reason: str | None
    """Why the search ended early. None if it ran to its budget or the user stopped it."""


def run_supervised_search(
    coordinator: Coordinator,
    tune: TuneThread,
    health: RayHealth,
    publisher: EnsemblePublisher,
    stop: StopSignalHandler,
    progress: ProgressCallback,
) -> SearchOutcome:
    """Return as soon as the last trial is recorded. The Tune thread may still be releasing its workers."""

    def should_continue() -> bool:
        return tune.is_alive() and not (coordinator.is_finished() or stop.signal or health.failure)

    coordinator.budget.reserved_seconds = _FINALIZATION_SECONDS
    tune.start()
    failure = None
    try:
        try:
            _publish_periodically(should_continue, coordinator, publisher, progress)
            if tune.failure and not stop.signal:
                raise tune.failure
        finally:
            coordinator.close_search()
    except Exception as error:
        if not (failure := health.detect_failure() or describe_resource_exhaustion(error, coordinator.directory.path)):
            raise
    return SearchOutcome(coordinator.records, failure or health.detect_failure() or _describe_abort_reason(coordinator))


def _publish_periodically(
    should_continue: Callable[[], bool],
    coordinator: Coordinator,
    publisher: EnsemblePublisher,
    progress: ProgressCallback,
) -> None:
    budget, manifest, published_count = coordinator.budget, None, 0
    next_publish_time = next_progress_time = 0.0
    while should_continue():
        time.sleep(_POLL_INTERVAL_SECONDS)
        if time.monotonic() < next_progress_time:
            continue
        coordinator.sync_journal()
        now, records = time.monotonic(), list(coordinator.records)
        complete_count = sum(record.state == "complete" for record in records)
        if complete_count > published_count and now >= next_publish_time and budget.get_remaining_seconds() > 1:
            with suppress(NoEnsembleError):
                manifest = publisher.publish_ensemble(records, is_final=False)
            cost, published_count = time.monotonic() - now, complete_count
            worker_count = np.clip(sum(record.state == "running" for record in records), *_WORKER_COUNT_BOUNDS)
            next_publish_time = now + max(_PUBLISH_INTERVAL_SECONDS, cost / (_MAX_PUBLISH_TIME_FRACTION * worker_count))
            budget.reserved_seconds = _FINALIZATION_SECONDS + min(2 * cost, _MAX_RESERVED_FRACTION * budget.seconds)
        progress(records, manifest)
        next_progress_time = now + _PROGRESS_INTERVAL_SECONDS


def _describe_abort_reason(coordinator: Coordinator) -> str | None:
    if (
        coordinator.wait_reason
        and not coordinator.started_trial_count
        and coordinator.budget.get_remaining_seconds() < 1
    ):
        return f"The search got no worker in its time: {coordinator.wait_reason}."
    if (reason := coordinator.abort_reason) is None:
        return None
    if reason.startswith(STARTUP_TIMEOUT):
        return f"The search stopped: {reason}."
    advice = f" {MEMORY_ADVICE}" if reason.startswith(StopReason.OUT_OF_MEMORY) else ""
    return f"The search stopped because one trial after another failed: {reason}.{advice}"
