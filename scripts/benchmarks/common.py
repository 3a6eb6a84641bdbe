"""Helpers shared by the benchmarks."""

import argparse
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import geometric_mean

import numpy as np
import pandas as pd
import psutil

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import TrialSpec
from tune_titanic.learners.mlp.backend import Backend, TrainingSetup
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.learners.mlp.training import MlpTraining


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a random seed")
    return parser


def time_command(*command_arguments: object) -> float:
    """Run tune-titanic with `command_arguments` and return the elapsed seconds."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tune_titanic", *map(str, command_arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - start


def measure_command(*command_arguments: object) -> tuple[float, float, float, float]:
    """Run tune-titanic. Return elapsed seconds, total CPU seconds, and peak GB of the driver and of all processes."""
    cpu_seconds_by_pid: dict[int, float] = {}
    start, peak_driver_bytes, peak_total_bytes = time.perf_counter(), 0, 0
    process = psutil.Popen(
        [sys.executable, "-m", "tune_titanic", *map(str, command_arguments)], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            cpu_seconds_by_pid |= {member.pid: sum(member.cpu_times()[:2]) for member in processes}
            memory = [member.memory_info().rss for member in processes]
            peak_driver_bytes, peak_total_bytes = max(peak_driver_bytes, memory[0]), max(peak_total_bytes, sum(memory))
        time.sleep(0.25)
    assert process.returncode == 0
    return (
        time.perf_counter() - start,
        sum(cpu_seconds_by_pid.values()),
        peak_driver_bytes / 1e9,
        peak_total_bytes / 1e9,
    )


def measure_backend_throughput(
    dataset: Dataset,
    hyperparameters: Hyperparameters,
    backend: Callable[[TrainingSetup], Backend],
    seconds: float,
    replicas_per_split: int = 1,
) -> float:
    """Return the epochs per second of `backend`, summed over the nets and including shuffling.

    The learning rate is capped as in the baselines.
    """
    unbounded_params = hyperparameters.model_copy(
        update={"epochs": 1e9, "schedule": "fixed", "learning_rate": min(hyperparameters.learning_rate, 1e-3)}
    )
    training = MlpTraining(dataset, TrialSpec("nets", unbounded_params.model_dump(), 0, replicas_per_split), backend)
    start = time.perf_counter()
    training.train_until(1, lambda: time.perf_counter() - start > seconds)
    return training.epochs / (time.perf_counter() - start)


def print_speedup_summary(label: str, ratios: list[float]) -> None:
    print(f"{label}: geometric mean {geometric_mean(ratios):.1f}x, lowest {min(ratios):.1f}x, over {len(ratios)} nets")


def make_synthetic_table(row_count: int, column_count: int, seed: int) -> pd.DataFrame:
    """Return a table of 80% numeric and 20% categorical columns, and a target `y` that depends on both types."""
    rng, categorical_count = np.random.default_rng(seed), column_count // 5
    numbers = rng.normal(size=(column_count - categorical_count, row_count)).round(4)
    codes = rng.integers(8, size=(categorical_count, row_count))
    logits = 2 * numbers[0] * numbers[1] + 2 * np.sin(2 * numbers[2]) + numbers[3] + (codes[0] % 2) - 0.5
    categories = np.array(["north", "south", "east", "west", "up", "down", "in", "out"], object)
    columns = {f"n{index}": values for index, values in enumerate(numbers)} | {
        f"c{index}": categories[values] for index, values in enumerate(codes)
    }
    return pd.DataFrame(columns | {"y": np.where(rng.logistic(size=row_count) < logits, "yes", "no")})
