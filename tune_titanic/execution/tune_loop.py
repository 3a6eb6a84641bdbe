"""Ray Tune's loop, with a searcher, a scheduler and a callback that delegate to the coordinator and the pool."""

import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.execution import ray_compat
from tune_titanic.execution.actors import ActorRegistry
from tune_titanic.execution.tensorboard import log_trial
from tune_titanic.execution.trainable import TrialRunner
from tune_titanic.storage.records import StopReason
from tune_titanic.tuning.assignment import Assignment
from tune_titanic.tuning.coordinator import Coordinator
from tune_titanic.tuning.pool import WorkerPool

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # state is stored in the run directory, not in Tune's snapshot
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_WARN_THRESHOLD_S": "1000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}
"""To be set while `run_trials` runs."""
_MAX_RESULTS_PER_RUNG = 2000
"""Bounds the cost of the percentile that ASHA computes at every report."""


class _SearchFinished(Exception):
    """Exits Tune's loop without its final snapshot and analysis, which take seconds and are unused."""


def _poll_cluster(coordinator: Coordinator, pool: WorkerPool) -> None:
    """Update `pool` and pass its state to `coordinator`. Raise `_SearchFinished` if the search has ended."""
    if coordinator.is_finished():
        raise _SearchFinished
    pool.poll_cluster()
    coordinator.wait_reason = pool.wait_reason
    coordinator.abort_reason = coordinator.abort_reason or pool.abort_reason


class _StatelessPickleMixin:
    """Pickles with no state. Tune pickles its searcher, scheduler and callbacks, but they are never restored."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class OptunaSearcher(_StatelessPickleMixin, Searcher):
    """Replaces Ray's `OptunaSearch`, which records stopped trials as complete and leaves others running."""

    def __init__(self, coordinator: Coordinator, pool: WorkerPool, actors: ActorRegistry, dataset: Any) -> None:
        super().__init__(metric="loss", mode="min")
        self._coordinator, self._pool, self._actors, self._dataset = coordinator, pool, actors, dataset
        self._has_requested_worker = False

    def suggest(self, trial_id: str) -> Any:
        """Return the config of a trial for an idle worker, or of a new worker's initialization, or None."""
        if worker := self._pool.acquire_worker():
            if assignment := self._coordinator.assign_next_trial(worker.device, self._pool.expected_worker_count):
                return self._actors.build_trial_config(trial_id, worker) | {"message": assignment}
            self._pool.release_worker(worker)
        elif worker := self._pool.request_worker():
            self._has_requested_worker = True
            init_request = self._coordinator.build_init_request(worker.device)
            return self._actors.build_trial_config(trial_id, worker) | {
                "message": init_request,
                "dataset": self._dataset,
            }
        elif not self._has_requested_worker:  # Until its first trial, Tune only polls here and calls no callback.
            _poll_cluster(self._coordinator, self._pool)
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_Recorder` notifies the coordinator, with more detail than Tune gives a searcher."""


class Scheduler(_StatelessPickleMixin, ASHAScheduler):
    """ASHA whose rungs include the run's earlier trials, and which lets protected trials finish.

    Each learner has its own rungs, since a fraction of epochs is not comparable to a fraction of boosting rounds.
    """

    def __init__(self, coordinator: Coordinator, on_trial: Callable[[Any, Any], None]) -> None:
        early_stopping, milestones = (
            coordinator.space.early_stopping,
            coordinator.space.early_stopping.compute_milestones(),
        )
        # Add 0.5, because ASHA counts its rungs by rounding a logarithm down.
        super().__init__(
            "progress", "loss", "min", max_t=milestones[-1] + 0.5, reduction_factor=early_stopping.reduction
        )
        self._on_trial = on_trial
        self._brackets_by_learner: dict[str, Any] = defaultdict(lambda: ray_compat.copy_asha_bracket(self))
        for record in coordinator.records[-_MAX_RESULTS_PER_RUNG:]:
            for losses, loss in zip(self._get_rungs(record.learner), record.rung_losses, strict=False):
                losses[record.number] = -loss

    def _get_rungs(self, learner: str) -> list[dict[Any, float]]:
        return ray_compat.get_asha_rungs(self._brackets_by_learner[learner])

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._on_trial(tune_controller, trial)
        message = trial.config["message"]
        learner = message.spec.learner if isinstance(message, Assignment) else ""
        ray_compat.assign_asha_bracket(self, trial.trial_id, self._brackets_by_learner[learner])

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not isinstance(trial.config["message"], Assignment):
            return self.CONTINUE
        decision = super().on_trial_result(tune_controller, trial, result)
        for losses in self._get_rungs(trial.config["message"].spec.learner):
            if len(losses) > _MAX_RESULTS_PER_RUNG:
                del losses[next(iter(losses))]
        return self.CONTINUE if trial.config["message"].is_protected else decision


def _read_worker_loss_reason(trial: Any) -> str:
    """Return why the worker of `trial` died.

    This parses the error text: Tune does not keep Ray's `OutOfMemoryError`, and a kill by the kernel has no own type.
    """
    text = Path(trial.error_file).read_text(errors="replace").rpartition("Failure #")[2]
    if "low on memory" in text or "OutOfMemoryError" in text:
        return f"{StopReason.OUT_OF_MEMORY} (Ray's memory monitor killed its worker)"
    if "MemoryError" in text:
        return f"{StopReason.OUT_OF_MEMORY} (MemoryError)"
    if "OOM killer" in text:
        return f"{StopReason.OUT_OF_MEMORY}, most likely (its worker was killed)"
    return "worker lost: " + " ".join(text.strip().splitlines()[-1].split())[:200]


class _Recorder(_StatelessPickleMixin, tune.Callback):
    def __init__(
        self, coordinator: Coordinator, pool: WorkerPool, actors: ActorRegistry, log_directory: Path | None
    ) -> None:
        self._coordinator, self._pool, self._actors, self._log_directory = coordinator, pool, actors, log_directory
        self._failure: OSError | MemoryError | None = None

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if result.get("has_started"):
            self._actors.get_worker(trial).has_started = True
            return
        if response := result.pop("init_response", None):
            self._coordinator.on_init_response(response)
            self._pool.on_worker_initialized(
                self._actors.detach_worker(trial), response.name, response.rejection_reason
            )
            return
        number = trial.config["message"].number
        if result["done"]:
            self._pool.release_worker(self._actors.detach_worker(trial))
        try:
            self._coordinator.on_report(number, result.pop("report"), result.get("loss"), result["done"])
            if result["done"] and self._log_directory:
                log_trial(self._log_directory, self._coordinator.records[number])
        except (OSError, MemoryError) as error:  # raised here, it would reach the user as a TuneError
            self._failure = error

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        reason, message = _read_worker_loss_reason(trial), trial.config["message"]
        self._pool.on_worker_lost(self._actors.detach_worker(trial), reason)
        self._coordinator.abort_reason = self._coordinator.abort_reason or self._pool.abort_reason
        if isinstance(message, Assignment):
            self._coordinator.on_worker_lost(message.number, reason)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if self._failure:
            raise self._failure
        _poll_cluster(self._coordinator, self._pool)
        for worker in self._pool.remove_surplus_workers():
            self._actors.release_worker(worker)
        trials[:] = [trial for trial in trials if not trial.is_finished()]  # Tune scans this list at every step


def run_trials(
    coordinator: Coordinator, dataset: Dataset, pool: WorkerPool, actors: ActorRegistry, log_directory: Path | None
) -> None:
    """Run trials until `coordinator` is finished. Write TensorBoard logs to `log_directory`, unless it is None."""
    with ExitStack() as stack:
        # Not a `TemporaryDirectory`, which a forked child's exit would delete.
        temporary_directory = tempfile.mkdtemp(prefix="tune-titanic-")
        stack.callback(shutil.rmtree, temporary_directory, ignore_errors=True)
        stack.enter_context(ray_compat.isolate_tune_random_state())
        tuner = tune.Tuner(
            tune.with_resources(TrialRunner, ActorRegistry.build_resource_request),
            tune_config=tune.TuneConfig(
                search_alg=OptunaSearcher(coordinator, pool, actors, ray.put(dataset)),
                scheduler=Scheduler(coordinator, actors.on_trial_added),
                num_samples=sys.maxsize,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=Path(temporary_directory).name,
                storage_path=temporary_directory,
                verbose=0,
                callbacks=[_Recorder(coordinator, pool, actors, log_directory)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        pool.poll_cluster()
        with suppress(_SearchFinished):
            tuner.fit()
