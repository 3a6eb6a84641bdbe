"""A search session on a run, from connecting to Ray to recording the last trial."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.publisher import EnsemblePublisher
from tune_titanic.execution.cluster import connect_to_ray
from tune_titanic.execution.cluster_resources import check_local_gpus, get_resource_snapshots
from tune_titanic.execution.environment import override_environment
from tune_titanic.execution.health import HealthMonitor
from tune_titanic.execution.kernels import ENTRY_POINTS
from tune_titanic.execution.local import LOCAL_RAY
from tune_titanic.execution.workers import WorkerOptions
from tune_titanic.learners.base import Device
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.coordinator import Coordinator
from tune_titanic.tuning.pool import WorkerPool
from tune_titanic.tuning.spaces.files import load_stored_space
from tune_titanic.tuning.startup_timer import StartupTimer
from tune_titanic.tuning.stop_signals import StopSignalHandler
from tune_titanic.tuning.supervisor import ProgressCallback, SearchOutcome, TuneThread, run_supervised_search

_TUNE_JOIN_TIMEOUT_SECONDS = 3.0
_SMALL_TABLE_BYTES = 20_000_000
"""After a search of a smaller table, its workers are kept for the next search. They still hold the table."""

SearchFunction = Callable[[RunDirectory, Dataset, EnsemblePublisher, ProgressCallback], SearchOutcome]


@contextmanager
def open_session(
    workers: WorkerOptions, budget: Budget, stop: StopSignalHandler, log: Callable[[str], None]
) -> Iterator[SearchFunction]:
    """Connect to Ray and yield the search function. Inside the block, a stop signal ends only the search.

    The caller must hold `RAY_LOCK`.
    """
    if not all(entry_point.is_cached for entry_point in ENTRY_POINTS):
        log("Compiling the training kernel. This happens once on a machine, and does not count towards `time`.")
        start = time.monotonic()
        for entry_point in ENTRY_POINTS:
            entry_point.load_function()
        budget.start_time += time.monotonic() - start

    with ExitStack() as stack:
        stack.enter_context(stop)
        connection = stack.enter_context(connect_to_ray(workers.address, workers.cpus, workers.ray_dashboard))
        if workers.gpus and connection.is_local:
            check_local_gpus(workers.gpus)
        if workers.ray_dashboard:
            log(f"Ray's dashboard: {connection.dashboard or 'see the output of your own ray.init()'}")

        def run_search(
            run_directory: RunDirectory, dataset: Dataset, publisher: EnsemblePublisher, progress: ProgressCallback
        ) -> SearchOutcome:
            from tune_titanic.execution.tune_loop import TUNE_ENVIRONMENT

            coordinator = Coordinator(run_directory, dataset, load_stored_space(run_directory), budget)
            log_directory = run_directory.path / "tensorboard" if workers.tensorboard else None
            if log_directory:
                from tune_titanic.execution.tensorboard import serve_logs

                log(f"TensorBoard: {stack.enter_context(serve_logs(log_directory))}")
            stack.enter_context(override_environment(TUNE_ENVIRONMENT))
            tune_thread = TuneThread(
                partial(_run_trials, coordinator, dataset, workers, connection.is_local, log_directory, log)
            )
            stack.callback(_join_tune_thread, tune_thread, connection.health)
            return run_supervised_search(coordinator, tune_thread, connection.health, publisher, stop, progress)

        yield run_search


def _run_trials(
    coordinator: Coordinator,
    dataset: Dataset,
    workers: WorkerOptions,
    is_private: bool,
    log_directory: Path | None,
    log: Callable[[str], None],
) -> None:
    from tune_titanic.execution.actors import ActorRegistry
    from tune_titanic.execution.tune_loop import run_trials

    budget = coordinator.budget
    is_reproducible = workers.cpus == 1 and workers.gpus is None and budget.trials < budget.seconds == math.inf
    gpus = 0 if is_reproducible or not coordinator.space.gpu_learners else workers.gpus
    actors = (LOCAL_RAY.idle_actors if is_private else None) or ActorRegistry()
    LOCAL_RAY.idle_actors = None
    requested_counts: dict[Device, int | None] = {"cpu": workers.cpus, "gpu": gpus}
    get_snapshots, timer = partial(get_resource_snapshots, is_private=is_private), StartupTimer(is_local=is_private)
    pool, keep_idle = WorkerPool(actors.search_id, get_snapshots, requested_counts, budget.trials, log, timer), False
    try:
        run_trials(coordinator, dataset, pool, actors, log_directory)
        keep_idle = is_private and dataset.x.nbytes < _SMALL_TABLE_BYTES
    finally:
        if not TuneThread.is_current_abandoned():  # otherwise its Ray is gone, and another may be running
            actors.finish_search(keep_idle=keep_idle)
            LOCAL_RAY.idle_actors = actors if keep_idle else None


def _join_tune_thread(tune_thread: threading.Thread, health: HealthMonitor) -> None:
    if health.failure is None:
        tune_thread.join(_TUNE_JOIN_TIMEOUT_SECONDS)
