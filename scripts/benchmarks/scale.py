"""Measure worker utilization on 8 nodes with 48 workers, and simulate larger clusters from the driver's cost.

Trials sleep for as long as their nets would train, and return parameters and predictions of the real sizes.
"""

import heapq
import math
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from common import create_parser, make_synthetic_table
from namespaces import HEAD_IP, restart_in_namespace, start_cluster

import tune_titanic
from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.manifest import read_manifest
from tune_titanic.execution import tune_loop
from tune_titanic.execution.trainable import TrialRunner
from tune_titanic.learners.base import CurvePoint, TrainingResult, TrialSpec
from tune_titanic.learners.mlp.input_mapping import build_architecture
from tune_titanic.learners.mlp.learner import MlpPlanner
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.sizing import TrialSizer
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.storage.records import StopReason, TrialRecord

NODE_COUNT, CPUS_PER_NODE = 8, 6
OPERATIONS_PER_SECOND = 1e11
"""A simulated worker's throughput, in the sizer's operations. It is close to one core of the benchmark machine."""


class SimulatedTraining:
    def __init__(self, dataset: Dataset, spec: TrialSpec) -> None:
        self._dataset = dataset
        self._rng = np.random.default_rng(spec.seed)
        hyperparameters = Hyperparameters(**spec.hyperparameters)
        self._net = build_architecture(dataset, hyperparameters)
        self._net_count = len(dataset.plan.get_splits(0)) * spec.replicas_per_split
        self._total_epochs = self._net_count * hyperparameters.epochs
        self._total_seconds = (
            self._total_epochs
            * TrialSizer(dataset, math.inf).estimate_epoch_cost(hyperparameters, "cpu")
            / OPERATIONS_PER_SECOND
        )
        self.best_loss, self.is_done, self.train_seconds, self.epochs = self._rng.uniform(0.4, 0.5), False, 0.0, 0.0
        self.curve = [CurvePoint(epoch, 0.4, 0.2, self.best_loss, 0.2) for epoch in range(16)]
        self.scores = {"error": 0.2, "log_loss": 0.4}
        self.scorer = SimpleNamespace(score_latest_predictions=dict)  # the search has no user metric

    def train_until(self, progress: float, interrupted: Callable[[], bool]) -> bool:
        time.sleep(progress * self._total_seconds - self.train_seconds)
        self.train_seconds = progress * self._total_seconds
        self.epochs = progress * self._total_epochs
        self.is_done = progress == 1
        return True

    def finish_training(self) -> TrainingResult:
        y = self._dataset.labels.y[
            np.sort(np.concatenate([split.validation for split in self._dataset.plan.get_splits(0)]))
        ]
        logits = 2 * y - 1 + np.random.default_rng(0).normal(size=len(y)) + self._rng.normal(0, self.best_loss, len(y))
        positive = (1 / (1 + np.exp(-logits))).astype(np.float32)
        parameters = {
            name: np.full((self._net_count, *shape), 0.01, np.float32)
            for name, shape in self._net.get_parameter_shapes().items()
        }
        return TrainingResult(
            MlpModel(self._net, parameters), np.c_[1 - positive, positive], None, self.best_loss, self.scores
        )


class SimulatedTrialRunner(TrialRunner):
    def setup(self, config: dict[str, Any]) -> None:
        MlpPlanner.start_training = lambda dataset, spec, device: (SimulatedTraining(dataset, spec), "cpu")  # type: ignore[assignment, return-value]
        super().setup(config)


def measure_driver_cost(output_path: Path, row_count: int, requested_workers: int, seconds: float, seed: int) -> float:
    """Run a search and return the driver's CPU seconds per trial.

    The measurement starts when every worker has finished a trial, and ends 10 s before the time limit.
    """
    samples, started, is_finished = [], time.monotonic(), threading.Event()

    def sample_cpu_clocks() -> None:
        while not is_finished.wait(0.2):
            for thread in threading.enumerate():
                if thread.name == "tune" and thread.ident:
                    tune_cpu_seconds = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
                    samples.append((time.monotonic() - started, tune_cpu_seconds, time.process_time()))

    threading.Thread(target=sample_cpu_clocks).start()
    table, test = make_synthetic_table(row_count, 20, seed), make_synthetic_table(2000, 20, seed + 1).drop(columns="y")
    options: dict[str, Any] = {
        "address": f"{HEAD_IP}:6379",
        "cpus": requested_workers,
        "time": seconds,
        "started": started,
        "seed": seed,
    }
    try:
        run = tune_titanic.search(table, "y", test=test, space="nets", out=output_path, quiet=True, **options)
    finally:
        is_finished.set()
    records = [record for record in run.directory.load_records() if record.train_seconds]
    first_end_by_worker = {
        record.worker: record.seconds for record in sorted(records, key=lambda record: -record.seconds)
    }
    start, stop = max(first_end_by_worker.values()), seconds - 10
    busy_seconds = sum(
        max(0, min(record.seconds, stop) - max(record.seconds - record.train_seconds, start)) for record in records
    )
    ended_records = [record for record in records if start < record.seconds < stop]
    times, *clocks = np.array(samples).T
    tune_cpu_seconds, driver_cpu_seconds = (
        np.ptp(np.interp([start, stop], times, clock)) / len(ended_records) for clock in clocks
    )
    updates = sum(start < point.seconds < stop for point in read_manifest(run.directory).curve)
    megabytes = (
        np.mean(
            [
                estimate_result_bytes(run.tables.dataset, record)
                for record in ended_records
                if record.state == "complete"
            ]
        )
        / 1e6
    )
    print(
        f"{len(first_end_by_worker)} workers, {requested_workers} requested: {busy_seconds / (NODE_COUNT * CPUS_PER_NODE * (stop - start)):.1%} occupied over {stop - start:.0f} s; "
        f"{len(ended_records)} trials of {np.mean([record.train_seconds for record in ended_records]):.1f} s with results of {megabytes:.1f} MB; "
        f"{updates} ensembles; a trial costs Tune's thread {tune_cpu_seconds * 1e3:.0f} ms and the driver {driver_cpu_seconds * 1e3:.0f} ms",
        flush=True,
    )
    return float(driver_cpu_seconds)


def estimate_result_bytes(dataset: Dataset, record: TrialRecord) -> int:
    net = build_architecture(dataset, Hyperparameters(**record.hyperparameters))
    return 4 * (net.weight_count * record.copies_per_split * len(dataset.plan.get_splits(0)) + 2 * len(dataset.labels))


def simulate_utilization(run: tune_titanic.Run, worker_count: int, cost: float, seconds: float = 3600) -> str:
    """Simulate the trials of `run`, sized for `worker_count` workers and `seconds`, queueing for one driver."""
    dataset, durations = run.tables.dataset, []
    sizer, fold_count = TrialSizer(dataset, seconds), len(dataset.plan.get_splits(0))
    for record in (record for record in run.directory.load_records() if not record.bases):
        hyperparameters = Hyperparameters(**record.hyperparameters)
        sizer.record_timing(
            "cpu",
            hyperparameters,
            1000,
            1000 * sizer.estimate_epoch_cost(hyperparameters, "cpu") / OPERATIONS_PER_SECOND,
        )
        hyperparameters, replicas_per_split = sizer.fit_params_to_budget(hyperparameters, "cpu", seconds, worker_count)
        full_seconds = (
            fold_count
            * replicas_per_split
            * hyperparameters.epochs
            * sizer.estimate_epoch_cost(hyperparameters, "cpu")
            / OPERATIONS_PER_SECOND
        )
        durations.append(full_seconds / 3 if record.reason == StopReason.EARLY_STOPPING else full_seconds)
    end_times, driver_time, busy_seconds, rng = [0.0] * worker_count, 0.0, 0.0, np.random.default_rng(0)
    while (driver_time := max(driver_time, heapq.heappop(end_times)) + cost) < seconds:
        heapq.heappush(end_times, end := driver_time + durations[rng.integers(len(durations))])
        busy_seconds += min(end, seconds) - driver_time
    return f"{worker_count} workers: {busy_seconds / worker_count / seconds:.0%} occupied by trials of {np.mean(durations):.0f} s"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--time", type=float, default=230)
    parser.add_argument(
        "--asked",
        type=int,
        nargs="+",
        default=[NODE_COUNT * CPUS_PER_NODE, 1000],
        help="the numbers of workers to request; Tune scans every request",
    )
    arguments = parser.parse_args()
    restart_in_namespace()
    tune_loop.TrialRunner = SimulatedTrialRunner  # type: ignore[misc]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory,
        start_cluster(Path(temporary_directory), NODE_COUNT, CPUS_PER_NODE),
    ):
        costs = [
            measure_driver_cost(
                Path(temporary_directory, str(requested_workers)),
                arguments.rows,
                requested_workers,
                arguments.time,
                arguments.seed,
            )
            for requested_workers in arguments.asked
        ]
        run = tune_titanic.Run(Path(temporary_directory, str(arguments.asked[0])))
        for worker_count in (48, 125, 250, 500, 1000):
            print(
                "Simulated,",
                simulate_utilization(run, worker_count, float(np.interp(worker_count, arguments.asked, costs))),
            )


if __name__ == "__main__":
    main()
