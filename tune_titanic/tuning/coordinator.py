"""Trial scheduling and recording on the driver, independent of Ray."""

import math
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.predictions import StoredPredictions
from tune_titanic.ensemble.stacking import can_stack, has_enough_errors
from tune_titanic.learners.base import BUILT_IN_LEARNERS, Device, get_planner_class
from tune_titanic.learners.throughput import ThroughputEstimator
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.storage.study import Study
from tune_titanic.tuning.assignment import (
    Assignment,
    TrialReport,
    WorkerInitRequest,
    WorkerInitResponse,
    build_trial_spec,
)
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.contributions import ContributionEstimator
from tune_titanic.tuning.sampler import Sampler
from tune_titanic.tuning.spaces.space import Space

_MAX_ATTEMPTS = 3
"""A trial fails after losing this many workers."""
_MIN_SECONDS_TO_START = 0.25
_REPORT_GRACE_SECONDS = 0.4
_FINAL_STACKING_FRACTION = 0.1
"""The last stacked trial starts when this fraction of the time budget remains."""
_JOURNAL_INTERVAL_SECONDS = 1.0
_MAX_CONSECUTIVE_FAILURES = 12
_RECENT_TRIALS = 200
_USER_TRIAL_TIME_FRACTION, _MIN_USER_TRIAL_SECONDS = 0.4, 10.0
_ORDER_CHECK_TRIAL_COUNT = 3
"""The number of trials that also run the temporal check, if the plan has one."""


class Coordinator:
    """Thread-safe: the Tune thread and the calling thread both use it."""

    def __init__(self, directory: RunDirectory, dataset: Dataset, space: Space, budget: Budget) -> None:
        self.space, self.budget = space, budget
        self.records = directory.load_verified_records()
        self.abort_reason: str | None = None
        """The last failure, once consecutive failures have aborted the search."""
        self.wait_reason: str | None = None
        """What the search is waiting for, while it has no worker."""
        self.directory, self._dataset, self._seed = directory, dataset, directory.settings.seed
        self._study = Study(directory.journal, self.records, dataset.task.objective_label)
        self._time_limits = ThroughputEstimator(budget.seconds)
        self._predictions, contribution_estimator = StoredPredictions(directory, dataset), None
        self._can_stack = can_stack(dataset)
        # In time order, gains would favour the trials whose bias happens to cancel the others' in a few windows.
        if directory.settings.weights == "greedy" and not dataset.plan.is_time_ordered:
            contribution_estimator = ContributionEstimator(
                self._predictions, uses_training_time=self._time_limits.is_timed
            )
        self._sampler = Sampler(
            space.filter_for_task(dataset.task),
            self._seed,
            self.records,
            self._study.get_trial,
            contribution_estimator,
            dataset.task.follows_user_metric,
        )
        self._get_planner = cache(lambda name: get_planner_class(name)(dataset, budget.seconds))
        self._lock = threading.RLock()
        self._first_trial_number = len(self.records)
        self._previous_seconds = max((record.seconds for record in self.records), default=0)
        self._needs_result = space.adapt and not any(record.state == "complete" for record in self.records)
        self._running: dict[int, Assignment] = {}
        self._proven_learners = {record.learner for record in self.records if record.state == "complete"}
        self._retry_queue: list[Assignment] = []
        self._attempt_counts: Counter[int] = Counter()
        self._worker_loss_reasons: dict[int, str] = {}
        self._consecutive_failure_count, self._is_closed = 0, False

    @property
    def started_trial_count(self) -> int:
        """The number of trials started since the search began or was resumed."""
        return len(self.records) - self._first_trial_number

    def build_init_request(self, device: Device) -> WorkerInitRequest:
        return WorkerInitRequest(
            device, self._sampler.sample_random_nets() if device == "gpu" else [], self.space.adapt
        )

    def on_init_response(self, response: WorkerInitResponse) -> None:
        if response.timing:
            self._get_planner("nets").record_timing("gpu", *response.timing)

    def assign_next_trial(self, device: Device, worker_count: int = 1) -> Assignment | None:
        """Return a trial for an idle worker on `device`, or None if the budget is exhausted."""
        with self._lock:
            if self._is_closed:
                return None
            if self._retry_queue:
                assignment = self._adapt_assignment_to_device(self._retry_queue.pop(0), device, worker_count)
            elif self._can_start_trial():
                assignment = self._create_assignment(device, worker_count)
            else:
                return None
            self._running[assignment.number] = assignment
            self._attempt_counts[assignment.number] += 1
            return assignment

    def _adapt_assignment_to_device(self, assignment: Assignment, device: Device, worker_count: int) -> Assignment:
        """Resize a retried trial for `device`, since one sized for a GPU might never finish on a CPU."""
        record = self.records[assignment.number]
        if device == assignment.device or not self.space.adapt:
            return replace(assignment, device=device)
        planner = self._get_planner(record.learner)
        resized_params, replica_count = planner.fit_params_to_budget(
            record.hyperparameters, device, self.budget.get_remaining_seconds(), worker_count
        )
        net = record.net.replace(planner.describe_model(record.hyperparameters), planner.describe_model(resized_params))
        record = self.records[record.number] = replace(
            record, hyperparameters=resized_params, copies_per_split=replica_count, net=net
        )
        return replace(assignment, device=device, spec=build_trial_spec(record, self.space.curve_points))

    def _can_exceed_budget(self) -> bool:
        """Return whether an adaptive space still needs its first completed trial. Only built-in learners qualify."""
        is_bounded = not self.started_trial_count or any(
            assignment.spec.learner in BUILT_IN_LEARNERS for assignment in (*self._running.values(), *self._retry_queue)
        )
        return self._needs_result and self.wait_reason is None and is_bounded

    def _can_start_trial(self) -> bool:
        has_time = self.budget.get_remaining_seconds() > _MIN_SECONDS_TO_START or (
            self._can_exceed_budget() and not self.started_trial_count
        )
        return has_time and self.started_trial_count < self.budget.trials and self.abort_reason is None

    def _create_assignment(self, device: Device, worker_count: int) -> Assignment:
        number, replica_count, remaining_seconds = len(self.records), 1, self.budget.get_remaining_seconds()
        max_trial_seconds = (
            self._time_limits.compute_trial_time_limit(remaining_seconds) if self._time_limits.is_timed else math.inf
        )
        is_ending = self._time_limits.is_timed and remaining_seconds < max(
            _FINAL_STACKING_FRACTION * self.budget.seconds, 3 * _MIN_SECONDS_TO_START
        )
        may_stack = self._can_stack and has_enough_errors(self.records[-_RECENT_TRIALS:], len(self._dataset.labels))
        proposal = self._sampler.propose_stacked_trial(number, is_ending) if may_stack else None
        sampled, trial, is_protected, bases = proposal or self._sampler.propose_trial(
            number, max_trial_seconds, on_gpu=device == "gpu", excluded_learners=self._list_unproven_learners()
        )
        if self._time_limits.is_timed:  # a timed search does not retrain a base whose parameters were deleted
            bases = tuple(filter(self.directory.trials.count_parameter_bytes, bases))
        planner, user_learner = self._get_planner(sampled.learner), self.space.user_learners.get(sampled.learner)
        hyperparameters = planner.adapt_params_to_data(sampled.hyperparameters)
        if self.space.adapt:
            hyperparameters, replica_count = planner.fit_params_to_budget(
                hyperparameters, device, remaining_seconds, worker_count
            )
        record = TrialRecord(
            number=number,
            seed=int(np.random.default_rng([self._seed, number, 1]).integers(2**31)),
            hyperparameters=hyperparameters,
            copies_per_split=replica_count,
            net=(sampled.learner if user_learner else "")
            + planner.describe_model(hyperparameters)
            + (f" on {len(bases)} trials" if bases else ""),
            learner=sampled.learner,
            checks=not bases and self._needs_order_check(),
            bases=list(bases),
            device=device,
            seconds=self._get_run_seconds(),
        )
        self._study.start_trial(record, trial.params, trial.distributions)
        self.records.append(record)
        deadline = math.inf if self._needs_result else time.time() + remaining_seconds
        if user_learner:  # Its cost is unknown. It may take all the time only if nothing else could use that.
            max_seconds = max(_USER_TRIAL_TIME_FRACTION * self.budget.seconds, _MIN_USER_TRIAL_SECONDS)
            is_capped = user_learner.is_incremental or len(self.space.learner_spaces) > 1
            deadline = time.time() + min(remaining_seconds, max_seconds if is_capped else remaining_seconds)
        milestones = self.space.early_stopping.compute_milestones()
        spec = build_trial_spec(record, self.space.curve_points)
        predictions = self._predictions.read_base_predictions(record)
        return Assignment(number, spec, device, milestones, deadline, is_protected, predictions)

    def _list_unproven_learners(self) -> set[str]:
        """Return the user's learners that are running and have never ended a trial in time. They may be hanging."""
        running = {assignment.spec.learner for assignment in self._running.values()} & self.space.user_learners.keys()
        return (
            running - self._proven_learners
            if len(self.space.learner_spaces) > 1 and self._time_limits.is_timed
            else set()
        )

    def _needs_order_check(self) -> bool:
        checked_records = (
            record for record in self.records if record.checks and record.state in ("running", "complete")
        )
        return (
            self._dataset.plan.temporal_check is not None
            and len(list(islice(checked_records, _ORDER_CHECK_TRIAL_COUNT))) < _ORDER_CHECK_TRIAL_COUNT
        )

    def on_report(self, number: int, report: TrialReport, rung_loss: float | None, is_pruned: bool) -> None:
        with self._lock:
            if number not in self._running:
                return
            record = replace(self.records[number], **report.changes)
            if rung_loss is not None:
                record.rung_losses = [*record.rung_losses, rung_loss]
            if record.state == "running" and is_pruned:
                record.state, record.reason = "pruned", StopReason.EARLY_STOPPING
            if record.state == "running" and self._get_run_seconds() - record.seconds < _JOURNAL_INTERVAL_SECONDS:
                self.records[number] = record
                return
            record.seconds = self._get_run_seconds()
            if report.tensors:
                validation = self._predictions.reduce_precision(number, report.tensors["validation"])
                self.directory.trials.write_trial(
                    record, report.architecture, report.tensors | {"validation": validation}
                )
                self._needs_result = False
            if record.state != "running":
                assignment = self._running.pop(number)
                self._get_planner(record.learner).record_timing(
                    assignment.device, record.hyperparameters, record.epochs, report.seconds
                )
            self._store_record(record)

    def on_worker_lost(self, number: int, reason: str) -> None:
        with self._lock:
            if (assignment := self._running.pop(number, None)) is None:
                return
            if self._attempt_counts[number] < _MAX_ATTEMPTS:
                self.records[number] = replace(self.records[number], rung_losses=[])
                self._retry_queue.append(assignment)
                self._worker_loss_reasons[number] = reason
            else:
                self._store_record(
                    replace(self.records[number], state="failed", reason=reason, seconds=self._get_run_seconds())
                )

    def _store_record(self, record: TrialRecord) -> None:
        self._study.update_trial(record)
        self.records[record.number] = record
        if record.state != "running":
            self._sampler.record_result(record)
            if record.state == "complete":
                self._proven_learners.add(record.learner)
            if (
                record.learner not in BUILT_IN_LEARNERS
                and self._proven_learners - {record.learner}
                and record.state == "failed"
            ):
                return  # A user's learner fails only its own trials.
            self._consecutive_failure_count = (
                self._consecutive_failure_count + 1
                if record.state == "failed" and record.reason != StopReason.DIVERGED
                else 0
            )
            running_learners = {assignment.spec.learner for assignment in self._running.values()}
            others_may_work = record.learner not in BUILT_IN_LEARNERS and running_learners - {record.learner}
            if self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES and not others_may_work:
                self.abort_reason = record.reason

    def is_finished(self) -> bool:
        with self._lock:
            if self._running or (self._retry_queue and self.abort_reason is None):
                return self._is_closed or (
                    self.budget.get_remaining_seconds() < -_REPORT_GRACE_SECONDS and not self._can_exceed_budget()
                )
            return self._is_closed or not self._can_start_trial()

    def close_search(self) -> None:
        """Record all unfinished trials as pruned, and ignore later reports."""
        with self._lock:
            unfinished = [*self._running, *(assignment.number for assignment in self._retry_queue)]
            self._running, self._retry_queue, self._is_closed = {}, [], True
            out_of_time = self.budget.get_remaining_seconds() <= 0
            for number in unfinished:
                record = replace(self.records[number], state="pruned", seconds=self._get_run_seconds())
                record.reason = StopReason.OUT_OF_TIME if out_of_time else StopReason.INTERRUPTED
                if out_of_time and self._worker_loss_reasons.get(number, "").startswith(StopReason.OUT_OF_MEMORY):
                    record.state, record.reason = "failed", self._worker_loss_reasons[number]
                self.records[number] = record
            for number in unfinished:
                self._store_record(self.records[number])
        self.sync_journal()

    def sync_journal(self) -> None:
        """Flush the journal to disk, without blocking trials on the lock."""
        self._study.sync_to_disk()

    def _get_run_seconds(self) -> float:
        return round(self._previous_seconds + self.budget.get_elapsed_seconds(), 3)
