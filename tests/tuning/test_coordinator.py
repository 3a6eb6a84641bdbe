"""The coordinator on a real run directory and study, with synthetic reports instead of workers."""

import math

import numpy as np
import pytest

from tests.helpers import QUICK_SPACE, ROOT, make_customer_table, prepare_table
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import StopReason
from tune_titanic.tuning.assignment import TrialReport, WorkerInitResponse
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.coordinator import Coordinator
from tune_titanic.tuning.spaces.files import parse_space


@pytest.fixture
def create_coordinator(tmp_path):
    """Return a factory of coordinators for an empty run. A second coordinator resumes that run."""
    directory, dataset = RunDirectory(tmp_path), prepare_table(make_customer_table(100), target="plan").dataset
    directory.write_settings(RunDirectory(ROOT / "tests/stored/format-1/run").settings)

    def create_instance(seconds=math.inf, trials=math.inf, text=""):
        return Coordinator(directory, dataset, parse_space(text + QUICK_SPACE, "space"), Budget(seconds, trials))

    return create_instance


def finish_trial(coordinator, assignment, state="complete", reason=""):
    changes = {"state": state, "reason": reason, "loss": 0.5}
    tensors = {"validation": np.full((100, 3), 1 / 3, np.float32)} if state == "complete" else None
    coordinator.on_report(assignment.number, TrialReport(changes, 0.1, "{}", tensors), None, True)


def read_stored_states(coordinator):
    return [(record.state, record.reason) for record in coordinator.directory.load_records()]


def test_trial_budget_limits_assignments(create_coordinator):
    coordinator = create_coordinator(trials=3)
    first, second, third, none = map(coordinator.assign_next_trial, ("gpu", "cpu", "cpu", "cpu"))
    assert (first.device, second.device, third.number, none) == ("gpu", "cpu", 2, None)
    finish_trial(coordinator, second)
    finish_trial(coordinator, first)
    assert not coordinator.is_finished()
    finish_trial(coordinator, third)
    assert coordinator.is_finished()
    assert read_stored_states(coordinator) == [("complete", "")] * 3


def test_a_trial_that_the_scheduler_stops_is_pruned(create_coordinator):
    coordinator = create_coordinator()
    coordinator.on_report(coordinator.assign_next_trial("cpu").number, TrialReport({}, 0.1), 0.7, True)
    assert read_stored_states(coordinator) == [("pruned", StopReason.EARLY_STOPPING)]
    assert coordinator.records[0].rung_losses == [0.7]


def test_trial_fails_after_losing_three_workers(create_coordinator):
    coordinator, assignments = create_coordinator(trials=1), []
    while assignment := coordinator.assign_next_trial("cpu"):
        assignments.append(assignment)
        coordinator.on_worker_lost(assignment.number, "worker lost")
    assert assignments == [assignments[0]] * 3
    assert read_stored_states(coordinator) == [("failed", "worker lost")]


@pytest.mark.parametrize(("reason", "is_aborted"), [("ImportError", True), (StopReason.DIVERGED, False)])
def test_consecutive_failures_abort_the_search_unless_diverged(create_coordinator, reason, is_aborted):
    coordinator = create_coordinator(trials=15)
    while assignment := coordinator.assign_next_trial("cpu"):
        finish_trial(coordinator, assignment, "failed", reason)
    assert (coordinator.abort_reason, len(coordinator.records)) == ((reason, 12) if is_aborted else (None, 15))


def test_close_prunes_running_trials_and_ignores_late_reports(create_coordinator):
    coordinator = create_coordinator()
    assignment = coordinator.assign_next_trial("cpu")
    coordinator.close_search()
    finish_trial(coordinator, assignment)
    assert (read_stored_states(coordinator), coordinator.assign_next_trial("cpu")) == (
        [("pruned", StopReason.INTERRUPTED)],
        None,
    )


def test_out_of_memory_reason_is_kept_at_timeout(create_coordinator):
    coordinator = create_coordinator(seconds=1000)
    coordinator.assign_next_trial("cpu")
    coordinator.on_worker_lost(coordinator.assign_next_trial("cpu").number, StopReason.OUT_OF_MEMORY)
    coordinator.budget.start_time -= 2000
    coordinator.close_search()
    assert read_stored_states(coordinator) == [("pruned", StopReason.OUT_OF_TIME), ("failed", StopReason.OUT_OF_MEMORY)]


def test_adaptive_space_runs_one_trial_with_zero_time_budget(create_coordinator):
    assert create_coordinator(seconds=0).assign_next_trial("cpu") is None
    coordinator = create_coordinator(seconds=0, text="adapt = true\n")
    assert (coordinator.assign_next_trial("cpu").deadline, coordinator.assign_next_trial("cpu")) == (math.inf, None)


def test_time_budget_is_enforced_without_workers(create_coordinator):
    coordinator = create_coordinator(seconds=0, text="adapt = true\n")
    assert not coordinator.is_finished()
    coordinator.wait_reason = "it needs 1 CPU"
    assert coordinator.is_finished()


def test_gpu_trial_is_sized_by_the_validation_timing(create_coordinator):
    def assign_gpu_trial(epochs_per_second):
        coordinator = create_coordinator(seconds=60, text="adapt = true\n")
        coordinator.on_init_response(
            WorkerInitResponse(
                "a GPU",
                timing=(coordinator.build_init_request("gpu").validation_hyperparameters[0], epochs_per_second, 1),
            )
        )
        return coordinator.assign_next_trial("gpu")

    assert assign_gpu_trial(1e6).spec.hyperparameters["epochs"] == 20
    assert assign_gpu_trial(1).spec.hyperparameters["epochs"] < 20


def test_trial_moved_from_gpu_is_resized_for_cpu_speed(create_coordinator):
    coordinator = create_coordinator(seconds=1000, text="adapt = true\n")
    hyperparameters = coordinator.build_init_request("gpu").validation_hyperparameters[0]
    coordinator.on_init_response(WorkerInitResponse("a GPU", timing=(hyperparameters, 1e6, 1)))
    on_gpu, on_cpu = coordinator.assign_next_trial("gpu"), coordinator.assign_next_trial("cpu")
    slow_result = TrialReport({"state": "pruned", "reason": StopReason.OUT_OF_TIME, "epochs": 1}, seconds=1e6)
    coordinator.on_report(on_cpu.number, slow_result, None, True)
    coordinator.on_worker_lost(on_gpu.number, "CUDA error")
    moved = coordinator.assign_next_trial("cpu")
    assert (moved.number, moved.device) == (on_gpu.number, "cpu")
    assert moved.spec.hyperparameters["epochs"] < on_gpu.spec.hyperparameters["epochs"] == 20
    assert moved.spec.replicas_per_split == 1 < on_gpu.spec.replicas_per_split
    assert coordinator.records[moved.number].hyperparameters == moved.spec.hyperparameters


def test_a_new_coordinator_continues_after_a_kill(create_coordinator):
    killed = create_coordinator()
    finished, running = killed.assign_next_trial("cpu"), killed.assign_next_trial("cpu")
    finish_trial(killed, finished)
    resumed = create_coordinator(trials=1)
    assignment = resumed.assign_next_trial("cpu")
    assert (assignment.number, resumed.assign_next_trial("cpu")) == (2, None)
    assert assignment.spec.seed not in (finished.spec.seed, running.spec.seed)
    assert read_stored_states(resumed)[:2] == [("complete", ""), ("pruned", StopReason.INTERRUPTED)]


def test_three_trials_run_the_temporal_check_and_a_failed_one_is_replaced(create_coordinator):
    coordinator = create_coordinator(trials=6)  # the customers have a date
    for state in ("complete", "failed", "complete", "complete", "complete", "complete"):
        finish_trial(coordinator, coordinator.assign_next_trial("cpu"), state)
    assert [record.checks for record in coordinator.records] == [True] * 4 + [False] * 2
