"""Benchmark complete searches: throughput, utilization, early stopping, startup and the driver's maximum trial rate."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from common import create_parser, measure_command, time_command

from tune_titanic import Run
from tune_titanic.execution.environment import override_environment
from tune_titanic.tuning.spaces.files import read_space

RAY_STARTUP_TIMING_CODE = "import time; start = time.time(); import ray; ray.init('local', include_dashboard=False); print(time.time() - start)"
MINIMAL_TRIALS_SPACE = """
[validation]
split = "last"
[early_stopping]
rungs = 1
[parameters]
layers = { low = 1, high = 3 }
width = { choices = [2, 4, 8], per_layer = true }
activation = ["ReLU", "tanh", "SiLU"]
dropout = { low = 0.0, high = 0.3 }
learning_rate = { low = 0.001, high = 0.1, log = true }
weight_decay = { low = 0.001, high = 0.1, log = true }
batch_size = [32, 64]
epochs = 3
"""


def measure_throughput(temporary_directory: Path, seed: int, table: list[str]) -> None:
    time_command("search", "--space", "fcdnn", "--time", 60, "--seed", seed, "--out", temporary_directory / "fcdnn")
    trials = Run(temporary_directory / "fcdnn").trials
    baseline_command = [
        sys.executable,
        str(Path(__file__).with_name("stock_tune.py")),
        str(temporary_directory / "fcdnn"),
        "60",
    ]
    baseline_epochs = int(
        subprocess.run(baseline_command, check=True, capture_output=True, text=True).stdout.split()[-1]
    )
    print(
        f"fcdnn for 60 s: {trials.epochs.sum():,.0f} epochs in {len(trials)} trials, against {baseline_epochs:,}: {trials.epochs.sum() / baseline_epochs:.0f}x"
    )


def measure_utilization(temporary_directory: Path, seed: int, table: list[str]) -> None:
    seconds, core_seconds, _, _ = measure_command(
        "search", *table, "--seed", seed, "--out", temporary_directory / "default"
    )
    trials = Run(temporary_directory / "default").trials
    train_seconds = trials.train_seconds.sum()
    print(
        f"Default search: {seconds:.1f} s and {len(trials)} trials; training is {train_seconds / core_seconds:.0%} of the "
        f"{core_seconds:.0f} core-seconds used, and {train_seconds / seconds / (os.cpu_count() or 1):.0%} of those available"
    )


def measure_early_stopping(temporary_directory: Path, seed: int, table: list[str]) -> None:
    """Compare the time to the best loss that both searches reach. The random sampler gives both the same trials."""
    (temporary_directory / "unstopped.toml").write_text(read_space("fcdnn").replace("\nrungs = ", "\nrungs = 0 # "))
    ratios = []
    for repeat in range(seed, seed + 5):
        curves = []
        for space in (temporary_directory / "unstopped.toml", "fcdnn"):
            output_path = temporary_directory / f"{Path(space).stem}{repeat}"
            time_command("search", "--space", space, "--time", 30, "--seed", repeat, "--out", output_path)
            trials = Run(output_path).trials
            complete = trials[trials.state == "complete"].sort_values("seconds")
            curves.append((complete.seconds.to_numpy() - trials.seconds.min(), complete.log_loss.cummin().to_numpy()))
        target_loss = max(losses[-1] for _, losses in curves)
        without_stopping, with_stopping = (seconds[np.argmax(losses <= target_loss)] for seconds, losses in curves)
        ratios.append(without_stopping / with_stopping)
        print(
            f"  log loss {target_loss:.4f} after {with_stopping:.1f} s with early stopping and {without_stopping:.1f} s without"
        )
    print(
        f"Early stopping: geometric mean {geometric_mean(ratios):.1f}x, from {min(ratios):.1f}x to {max(ratios):.1f}x"
    )


def measure_startup(temporary_directory: Path, seed: int, table: list[str]) -> None:
    (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would ask cloud metadata addresses
    isolated_environment = os.environ | {
        "HOME": str(temporary_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    ray_startup_seconds, first_trial_seconds, warm_seconds = [], [], []
    for repeat in range(3):
        ray_startup_seconds.append(
            float(
                subprocess.check_output(
                    [sys.executable, "-c", RAY_STARTUP_TIMING_CODE], env=isolated_environment, stderr=subprocess.DEVNULL
                ).split()[-1]
            )
        )
        warm_seconds.append(
            time_command("search", "--trials", 2, "--seed", seed, "--out", temporary_directory / f"warm{repeat}")
        )
        first_trial_seconds.append(Run(temporary_directory / f"warm{repeat}").trials.seconds.min())
    with override_environment({"NUMBA_CACHE_DIR": str(temporary_directory / "cache")}):
        cold_seconds = time_command("search", "--trials", 2, "--seed", seed, "--out", temporary_directory / "cold")
    print(
        f"First trial ends after {median(first_trial_seconds):.1f} s; a bare Ray takes {median(ray_startup_seconds):.1f} s: {median(first_trial_seconds) / median(ray_startup_seconds):.2f}x"
    )
    print(f"A cold kernel cache adds {cold_seconds - median(warm_seconds):.1f} s")


def measure_driver_throughput(temporary_directory: Path, seed: int, table: list[str]) -> None:
    """Measure the driver's trial rate on 5,000 TPE trials with negligible training."""
    (temporary_directory / "empty.toml").write_text(
        MINIMAL_TRIALS_SPACE.replace('split = "last"', "folds = 2") if table else MINIMAL_TRIALS_SPACE
    )
    options = [
        *table,
        "--space",
        temporary_directory / "empty.toml",
        "--trials",
        5000,
        "--seed",
        seed,
        *([] if table else ["--cutoff", 1]),
        "--out",
        temporary_directory / "ceiling",
    ]
    gigabytes = measure_command("search", *options)[2]
    end_times = np.sort(Run(temporary_directory / "ceiling").trials.seconds)
    early, late = (end_times[500] - end_times[0]) / 500, (end_times[-1] - end_times[-501]) / 500
    print(
        f"Driver: {len(end_times) / np.ptp(end_times):.0f} trials/s; the first 500 take {early * 1e3:.1f} ms each, the last {late * 1e3:.1f}; {gigabytes:.2f} GB"
    )
    megabytes = sum(path.stat().st_size for path in (temporary_directory / "ceiling").rglob("*")) / 1e6
    print(
        f"  {megabytes:.0f} MB on disk for {Run(temporary_directory / 'ceiling').trials.state.value_counts().to_dict()}"
    )
    for command_arguments in (["trials"], ["ensemble"], ["resume", "--trials", 1]):
        print(
            f"  {command_arguments[0]} at 5,000 trials: {time_command(command_arguments[0], temporary_directory / 'ceiling', *command_arguments[1:]):.2f} s"
        )


BENCHMARKS: dict[str, Callable[[Path, int, list[str]], None]] = {
    "throughput": measure_throughput,
    "utilisation": measure_utilization,
    "early_stopping": measure_early_stopping,
    "start_up": measure_startup,
    "ceiling": measure_driver_throughput,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument(
        "--table", nargs=2, metavar=("TRAIN", "TARGET"), help="for utilisation and ceiling; default: Titanic"
    )
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the runs")
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}, {os.cpu_count()} cores")
    table = [arguments.table[0], "--target", arguments.table[1]] if arguments.table else []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.only:
            BENCHMARKS[name](arguments.keep or Path(temporary_directory), arguments.seed, table)


if __name__ == "__main__":
    main()
