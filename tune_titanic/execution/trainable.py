"""The Tune trainable: one trial on one worker, reporting at each rung."""

import math
import os
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import tune

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.stacking import build_stacking_dataset
from tune_titanic.execution.kernels import ENTRY_POINTS
from tune_titanic.learners.base import (
    BUILT_IN_LEARNERS,
    DivergedError,
    LibraryError,
    Training,
    TrainingResult,
    get_planner_class,
)
from tune_titanic.learners.mlp import gpu_validation
from tune_titanic.storage.records import StopReason
from tune_titanic.storage.trial_files import PARAMETER_PREFIX
from tune_titanic.tuning.assignment import Assignment, TrialReport, WorkerInitRequest, WorkerInitResponse
from tune_titanic.utils.files import Tensors
from tune_titanic.utils.formatting import round_significant

_MAX_TRACEBACK_LENGTH = 4000
_GRACE_SECONDS = 2.0


class _DeadlinePassed(BaseException):
    """Not an `Exception`, so that a learner's own handlers do not catch it."""


@contextmanager
def _interrupt_user_code(assignment: Assignment) -> Iterator[None]:
    """Free the worker from a user's learner that is still running shortly after its trial's deadline."""
    if assignment.spec.learner in BUILT_IN_LEARNERS or math.isinf(assignment.deadline):
        yield
        return

    def raise_deadline(*_: object) -> None:
        raise _DeadlinePassed

    previous_handler = signal.signal(signal.SIGALRM, raise_deadline)
    signal.setitimer(signal.ITIMER_REAL, max(assignment.deadline - time.time(), 0) + _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


class TrialRunner(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        if "dataset" in config:
            self._dataset: Dataset = ray.get(config["dataset"])
        self._assignment: Any = config["message"]
        self._training: Training | None = None
        self._rung, self._seconds = 0, 0.0
        self._device: str = self._assignment.device
        return True

    def step(self) -> dict[str, Any]:
        """Train to the next milestone. An exception, including out of memory, fails only this trial.

        A CUDA error leaves the process unusable, so it propagates to Tune, which terminates the worker.
        """
        if isinstance(self._assignment, WorkerInitRequest):
            if self.iteration == 0:  # lets the driver tell a slow initialization from a process that never starts
                return {"has_started": True}
            return {"init_response": self._initialize_worker(self._assignment), "done": True}
        milestone, training_result = self._assignment.milestones[self._rung], None
        self._rung += 1
        try:
            with _interrupt_user_code(self._assignment):
                outcome, training_result = self._train_to_milestone(milestone)
        except _DeadlinePassed:
            outcome = {"state": "pruned", "reason": StopReason.OUT_OF_TIME}
        except DivergedError:
            outcome = {"state": "failed", "reason": StopReason.DIVERGED}
        except LibraryError as error:
            outcome = {
                "state": "failed",
                "reason": f"{StopReason.LIBRARY_UNAVAILABLE} ({str(error).splitlines()[0][:200]})",
            }
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if type(error).__name__.endswith("MemoryError"):  # torch's OutOfMemoryError does not subclass MemoryError
                reason = f"{StopReason.OUT_OF_MEMORY} ({reason})"
            elif "CUDA" in reason and self._assignment.device == "gpu":
                raise RuntimeError(reason) from None  # without torch's types, which the driver would have to import
            outcome = {
                "state": "failed",
                "reason": reason,
                "traceback": traceback.format_exc()[-_MAX_TRACEBACK_LENGTH:],
            }

        changes = self._collect_progress() | outcome
        model_data = (
            (training_result.model.architecture.model_dump_json(), _collect_tensors(training_result))
            if training_result
            else ()
        )
        result = {"report": TrialReport(changes, self._seconds, *model_data), "done": "state" in outcome}
        if self._training and "state" not in outcome:
            return result | {
                "progress": milestone,
                "loss": outcome["scores"].get("objective", self._training.best_loss),
            }
        self._training = None
        return result

    def _initialize_worker(self, request: WorkerInitRequest) -> WorkerInitResponse:
        for entry_point in ENTRY_POINTS:
            entry_point.load_function()
        if request.device == "cpu":
            return WorkerInitResponse(socket.gethostname())
        name = f"GPU {ray.get_gpu_ids()[0]} of {socket.gethostname()}"
        if not request.validation_hyperparameters:  # Only users' learners will use it.
            import torch

            return WorkerInitResponse(name, None if torch.cuda.is_available() else "torch cannot use it through CUDA")
        try:
            return WorkerInitResponse(
                name,
                timing=gpu_validation.validate_gpu(
                    self._dataset, request.validation_hyperparameters, adapts=request.is_adaptive
                ),
            )
        except gpu_validation.GpuValidationError as error:
            return WorkerInitResponse(name, str(error))

    def _train_to_milestone(self, milestone: int) -> tuple[dict[str, Any], TrainingResult | None]:
        assignment: Assignment = self._assignment
        if self._training is None:
            learner = get_planner_class(assignment.spec.learner)
            dataset = build_stacking_dataset(self._dataset, assignment.base_predictions)
            self._training, self._device = learner.start_training(dataset, assignment.spec, assignment.device)
        start = time.perf_counter()
        try:
            if not self._training.train_until(
                milestone / assignment.milestones[-1], lambda: time.time() > assignment.deadline
            ):
                return {"state": "pruned", "reason": StopReason.OUT_OF_TIME}, None
            if not self._training.is_done:
                return {"scores": self._training.scores | self._training.scorer.score_latest_predictions()}, None
            training_result = self._training.finish_training()
        finally:
            self._seconds += time.perf_counter() - start
        return {"state": "complete", "loss": training_result.loss, "scores": training_result.scores}, training_result

    def _collect_progress(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"device": self._device, "worker": f"{socket.gethostname()}:{os.getpid()}"}
        if training := self._training:
            changes |= {"epochs": round(training.epochs, 3), "train_seconds": round(training.train_seconds, 5)}
            changes["curve"] = [[round_significant(value, 5) for value in point] for point in training.curve]
            changes |= {"loss": training.curve[-1].loss, "scores": training.scores} if training.curve else {}
        return changes


def _collect_tensors(training_result: TrainingResult) -> Tensors:
    tensors = {PARAMETER_PREFIX + name: value for name, value in training_result.model.parameters.items()}
    tensors["validation"] = training_result.validation
    return (
        tensors
        if training_result.temporal_check_predictions is None
        else tensors | {"last_rows": training_result.temporal_check_predictions}
    )
