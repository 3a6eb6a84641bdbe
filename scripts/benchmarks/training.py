"""Training speed on one core, against eager PyTorch and against 128 nets in one `baddbmm`."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import create_parser, measure_backend_throughput, print_speedup_summary, time_command
from peers import TorchBaseline, sample_nets
from threadpoolctl import threadpool_limits

import tune_titanic
from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.titanic import TRAIN_PATH
from tune_titanic.learners.mlp.cpu import CpuBackend
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.model_selection.splits import Split, SplitPlan
from tune_titanic.preprocessing import titanic
from tune_titanic.preprocessing.encoded_columns import EncodedColumn
from tune_titanic.tasks.classification import Classification
from tune_titanic.utils.arrays import Labels

BATCHED_NET_COUNT = 128


def measure_fcdnn_space(count: int, seed: int) -> None:
    """Compare the throughput that a real search records for `count` trials with the PyTorch baselines."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_command(
            "search",
            "--space",
            "fcdnn",
            "--trials",
            count,
            "--cpus",
            1,
            "--seed",
            seed,
            "--cutoff",
            1,
            "--out",
            temporary_directory,
        )
        run = tune_titanic.Run(temporary_directory)
        dataset, eager_speedups, batched_speedups = run.tables.dataset, [], []
        for record in run.directory.load_records():
            hyperparameters = Hyperparameters(**record.hyperparameters)
            kernel_throughput = record.epochs / record.train_seconds
            eager_speedups.append(kernel_throughput / TorchBaseline(dataset, hyperparameters).measure_throughput(0.3))
            batched_speedups.append(
                kernel_throughput / TorchBaseline(dataset, hyperparameters, BATCHED_NET_COUNT).measure_throughput(0.3)
            )
            name = f"{record.net} {hyperparameters.optimizer} batch {hyperparameters.batch_size}"
            print(
                f"  {name:60} {kernel_throughput:8.0f} epochs/s {eager_speedups[-1]:6.0f}x {batched_speedups[-1]:5.1f}x"
            )
    print_speedup_summary("fcdnn space, against eager PyTorch", eager_speedups)
    print_speedup_summary("fcdnn space, against baddbmm", batched_speedups)


def measure_default_space(table: Path, target: str, count: int, seed: int) -> None:
    dataset, samples = sample_nets(table, target, "nets", count, seed)
    ratios = []
    for hyperparameters in samples:
        baseline_throughput = max(
            TorchBaseline(dataset, hyperparameters, net_count).measure_throughput(0.5)
            for net_count in (1, BATCHED_NET_COUNT)
        )
        ratios.append(measure_backend_throughput(dataset, hyperparameters, CpuBackend, 0.5) / baseline_throughput)
        print(
            f"  {hyperparameters.hidden} {hyperparameters.embedding} batch {hyperparameters.batch_size}: {ratios[-1]:.1f}x"
        )
    print_speedup_summary(f"nets space on {table}, against the faster of the two", ratios)


def measure_peak_fraction(seed: int) -> None:
    """Print the FLOP/s of the kernel's matrix products as a fraction of the peak of NumPy's or torch's BLAS."""
    rng, rows = np.random.default_rng(seed), np.arange(4096, dtype=np.int32)
    x = rng.normal(size=(1, len(rows), 26)).astype(np.float32)
    plan, labels = SplitPlan([Split(rows[256:], rows[:256])], rows), Labels.create_unweighted(rows % 2)
    dataset = Dataset(x, [EncodedColumn("plain", 0)] * 26, labels, Classification(class_count=2), plan)
    hyperparameters = Hyperparameters(hidden=(256, 256, 256), batch_size=256)
    operations_per_epoch = (len(rows) - 256) * (4 * 26 * 256 + 6 * (2 * 256 * 256 + 256 * 2))
    kernel_throughput = (
        max(measure_backend_throughput(dataset, hyperparameters, CpuBackend, 1) for _ in range(3))
        * operations_per_epoch
    )
    peak = 0.0
    for size in (256, 768, 1536):
        square = rng.normal(size=(size, size)).astype(np.float32)
        for matrix in (square, torch.from_numpy(square)):
            for _ in range(5):
                repeats, start = (1536 // size) ** 3, time.perf_counter()
                for _ in range(repeats):
                    matrix @ matrix
                peak = max(peak, 2 * size**3 * repeats / (time.perf_counter() - start))
    print(
        f"26-256-256-256-2, batch 256: {kernel_throughput / 1e9:.1f} GFLOP/s, {kernel_throughput / peak:.0%} of the peak of {peak / 1e9:.1f}"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--nets", type=int, default=60)
    parser.add_argument("--table", type=Path, default=TRAIN_PATH, help="for the default space")
    parser.add_argument("--target", default=titanic.TARGET_COLUMN)
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}, {os.cpu_count()} cores, one in use")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    threadpool_limits(1)
    measure_fcdnn_space(arguments.nets, arguments.seed)
    measure_default_space(arguments.table, arguments.target, arguments.nets // 3, arguments.seed)
    measure_peak_fraction(arguments.seed)


if __name__ == "__main__":
    main()
