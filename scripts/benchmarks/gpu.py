"""The torch back end against eager PyTorch training one net at a time on the same device. Needs no Ray."""

import time
from pathlib import Path

import numpy as np
from common import create_parser, make_synthetic_table, measure_backend_throughput, print_speedup_summary
from peers import TorchBaseline, sample_nets

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import TrialSpec
from tune_titanic.learners.mlp.cpu import CpuBackend
from tune_titanic.learners.mlp.gpu import TorchBackend, describe_device, get_default_device
from tune_titanic.learners.mlp.input_mapping import build_architecture
from tune_titanic.learners.mlp.sizing import TrialSizer
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.learners.mlp.training import MlpTraining

_TIMED_STEP_COUNT = 256


def measure_latency(dataset: Dataset, hyperparameters: Hyperparameters, replicas_per_split: int) -> tuple[float, float]:
    """Return the seconds to set up a trial and the seconds per step inside the back end, both after a warm-up."""
    spec = TrialSpec(
        "nets", hyperparameters.model_dump() | {"schedule": "fixed", "learning_rate": 1e-3}, 0, replicas_per_split
    )
    MlpTraining(dataset, spec, TorchBackend).train_until(0)
    start = time.perf_counter()
    training = MlpTraining(dataset, spec, TorchBackend)
    setup_seconds = time.perf_counter() - start
    training.run_steps(_TIMED_STEP_COUNT)
    return setup_seconds, training.train_seconds / _TIMED_STEP_COUNT


def print_cost_model(operation_counts: list[float], step_seconds: list[float]) -> None:
    """Fit `seconds = overhead + operations / throughput` by relative error. `mlp.sizing` uses their product."""
    slope, intercept = np.polyfit(operation_counts, step_seconds, 1, w=1 / np.array(step_seconds))
    print(f"Step overhead: {intercept * 1e6:.0f} us, equivalent to {intercept / slope:.2g} operations per net")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--table", type=Path, help="default: a generated table")
    parser.add_argument("--target", default="y")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the generated table")
    parser.add_argument("--nets", type=int, default=8, help="the number of sampled configurations")
    parser.add_argument("--seconds", type=float, default=2, help="per configuration and implementation")
    arguments, device = parser.parse_args(), get_default_device()
    table = arguments.table or make_synthetic_table(arguments.rows, 50, arguments.seed)
    dataset, samples = sample_nets(table, arguments.target, "nets", arguments.nets, arguments.seed)
    sizer = TrialSizer(dataset, 1e9)
    net_count = sizer.gpu_replicas_per_split * len(dataset.plan.get_splits(0))
    print(
        f"Seed {arguments.seed}, {len(dataset.labels):,} rows, {net_count} nets per trial, on {describe_device(device)}"
    )
    eager_speedups, cpu_speedups, operation_counts, step_latencies = [], [], [], []
    for sample in samples:
        hyperparameters = sizer.fit_params_to_budget(sample, "cpu", 1e9, 1)[0]
        setup_seconds, step_seconds = measure_latency(dataset, hyperparameters, sizer.gpu_replicas_per_split)
        batched = measure_backend_throughput(
            dataset, hyperparameters, TorchBackend, arguments.seconds, sizer.gpu_replicas_per_split
        )
        eager = TorchBaseline(dataset, hyperparameters, device=device.type).measure_throughput(arguments.seconds)
        one_core = measure_backend_throughput(dataset, hyperparameters, CpuBackend, arguments.seconds)
        eager_speedups.append(batched / eager)
        cpu_speedups.append(batched / one_core)
        operation_counts.append(hyperparameters.batch_size * sizer.count_row_operations(hyperparameters, "gpu"))
        step_latencies.append(step_seconds)
        print(
            f"  {build_architecture(dataset, hyperparameters)} batch {hyperparameters.batch_size}: setup {setup_seconds * 1e3:.0f} ms, step {step_seconds * 1e6:.0f} us; "
            f"net-epochs/s: batched {batched:.2f}, eager {eager:.2f}, one CPU worker {one_core:.2f}"
        )
    print_speedup_summary("Against eager PyTorch", eager_speedups)
    print_speedup_summary("Against one CPU worker", cpu_speedups)
    if len(set(operation_counts)) > 1:
        print_cost_model(operation_counts, step_latencies)


if __name__ == "__main__":
    main()
