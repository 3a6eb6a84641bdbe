"""Validation of a GPU before it receives trials: it must agree with the CPU kernel and be faster than one core."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import TrialSpec
from tune_titanic.learners.mlp.backend import Backend, TrainingSetup
from tune_titanic.learners.mlp.cpu import CpuBackend
from tune_titanic.learners.mlp.input_mapping import adapt_params_to_data
from tune_titanic.learners.mlp.sizing import TrialSizer
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.learners.mlp.training import MlpTraining

_COMPARISON_STEP_COUNT, _COMPARISON_ROW_COUNT = 5, 256
_RELATIVE_TOLERANCE = 0.05
"""The maximum deviation from the CPU kernel, as a fraction of the change in outputs over the compared steps."""
_BENCHMARK_SECONDS = 0.15


class GpuValidationError(Exception):
    """A GPU is unusable, incorrect or too slow, so it receives no trials."""


class Timing(NamedTuple):
    hyperparameters: dict[str, Any]
    epochs: float
    seconds: float


def validate_gpu(dataset: Dataset, samples: list[dict[str, Any]], *, adapts: bool) -> Timing:
    """Validate the CUDA device with `measure_backend`. Raise GpuValidationError if it is rejected."""
    try:
        from tune_titanic.learners.mlp import gpu

        if gpu.get_default_device().type != "cuda":
            raise GpuValidationError(f"torch {version('torch')} cannot use it through CUDA")
        return measure_backend(gpu.TorchBackend, dataset, samples, adapts=adapts)
    except (ImportError, OSError, RuntimeError) as error:
        raise GpuValidationError(f"{type(error).__name__}: {error}".splitlines()[0][:200]) from error


def measure_backend(
    backend: Callable[[TrainingSetup], Backend], dataset: Dataset, samples: list[dict[str, Any]], *, adapts: bool
) -> Timing:
    """Time `backend` on the median-cost configuration of `samples`, which are drawn from the search space.

    With `adapts`, size the configuration as an adaptive search does. Raise GpuValidationError if `backend` disagrees
    with the CPU kernel or is slower than it.
    """
    sizer, replicas_per_split = TrialSizer(dataset, math.inf), 1
    candidates = [adapt_params_to_data(dataset, Hyperparameters(**sample)) for sample in samples]
    median_params = sorted(
        candidates, key=lambda candidate: candidate.epochs * sizer.estimate_epoch_cost(candidate, "cpu")
    )[len(candidates) // 2]
    if adapts:
        median_params, replicas_per_split = (
            sizer.fit_params_to_budget(median_params, "cpu", math.inf, 1)[0],
            sizer.gpu_replicas_per_split,
        )
    benchmark_params = median_params.model_dump() | {"schedule": "fixed", "learning_rate": 0.003, "optimizer": "Adam"}
    spec = TrialSpec("nets", benchmark_params, seed=0)
    cpu_training = MlpTraining(dataset, spec, CpuBackend)
    _compare_backends(cpu_training, MlpTraining(dataset, spec, backend))

    start = time.perf_counter()
    gpu_training = MlpTraining(dataset, replace(spec, replicas_per_split=replicas_per_split), backend)
    setup_seconds, step_count = time.perf_counter() - start, gpu_training.batches.step_count
    gpu_step_seconds = _measure_step_seconds(gpu_training, time.perf_counter)
    gpu_seconds = setup_seconds + step_count * gpu_step_seconds
    cpu_seconds = step_count * _measure_step_seconds(cpu_training, time.thread_time)
    if gpu_seconds > cpu_seconds:
        raise GpuValidationError(
            f"a typical trial would take {gpu_seconds:.2g} s on it, and {cpu_seconds:.2g} s on one core"
        )
    return Timing(benchmark_params, gpu_training.epochs, gpu_training.batches.completed_step_count * gpu_step_seconds)


def _compare_backends(cpu_training: MlpTraining, gpu_training: MlpTraining) -> None:
    rows = [net_rows[:_COMPARISON_ROW_COUNT] for net_rows in cpu_training.scorer.rows]
    initial = np.concatenate(cpu_training.backend.predict(rows))
    for training in (cpu_training, gpu_training):
        training.run_steps(_COMPARISON_STEP_COUNT)
    expected, actual = (np.concatenate(training.backend.predict(rows)) for training in (cpu_training, gpu_training))
    if not np.abs(actual - expected).mean() <= _RELATIVE_TOLERANCE * np.abs(expected - initial).mean() + 1e-6:
        raise GpuValidationError(f"its results differ from the CPU kernel's after {_COMPARISON_STEP_COUNT} steps")


def _measure_step_seconds(training: MlpTraining, clock: Callable[[], float]) -> float:
    start, first_step, chunk_size = clock(), training.batches.completed_step_count, 4
    while (seconds := clock() - start) < _BENCHMARK_SECONDS:
        training.run_steps(chunk_size := min(2 * chunk_size, 256))
    return seconds / (training.batches.completed_step_count - first_step)
