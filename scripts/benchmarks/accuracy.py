"""Compare test log loss or RMSE with a baseline, on a directory of tables.

The directory has an `index.csv` with the columns `table`, `target` and `task`, and for each table `TABLE/train.csv` and
`TABLE/test.csv`. The baseline is AutoGluon, or LightGBM for a numeric target with --order. It runs in a separate
environment, whose Python is given with --peer. Without --peer, the reference is the index's `autogluon` column, if
present.
"""

import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from common import create_parser, time_command

import tune_titanic


def compute_test_loss(predicted: pd.DataFrame, labels: pd.Series, is_regression: bool) -> float:
    if is_regression:
        return float(np.sqrt(np.mean((predicted[labels.name] - labels.astype(float)) ** 2)))
    true_class_probabilities = predicted.to_numpy()[np.arange(len(labels)), predicted.columns.get_indexer(labels)]
    return float(-np.log(true_class_probabilities.astype(float).clip(1e-7)).mean())


def measure_accuracy(
    entry: dict[Any, Any], arguments: Namespace, temporary_directory: Path
) -> Iterator[dict[str, Any]]:
    train, test = (arguments.directory / entry["table"] / f"{part}.csv" for part in ("train", "test"))
    target = entry["target"]
    task = entry["task"]
    output_path = temporary_directory / "out.csv"
    reference = entry.get("autogluon", np.nan)
    labels, is_regression = pd.read_csv(test, dtype=str, keep_default_na=False)[target], task == "regression"
    if arguments.peer:
        script = Path(__file__).with_name("lightgbm_peer.py" if arguments.order else "autogluon_peer.py")
        subprocess.run(
            [arguments.peer, script, train, test, target, task, output_path], check=True, capture_output=True
        )
        reference = compute_test_loss(pd.read_csv(output_path), labels, is_regression)
    options = ["--target", target, "--task", task, "--seed", arguments.seed]
    options += [
        argument
        for name in ("order", "space")
        if (value := getattr(arguments, name))
        for argument in (f"--{name}", value)
    ]
    if arguments.spaces and (held_out_space := arguments.spaces / entry["table"] / "space.toml").exists():
        (temporary_directory / "space.toml").write_text(
            'learners = ["nets"]\n' * (arguments.space == "nets") + held_out_space.read_text()
        )
        options += ["--space", temporary_directory / "space.toml"]
    for seconds in arguments.time:
        path = temporary_directory / str(seconds)
        elapsed_seconds = time_command("search", train, *options, "--time", seconds, "--out", path)
        time_command(
            "predict", path, test, *(["--interval", 0.9] if is_regression else ["--proba"]), "--out", output_path
        )
        run, predicted = tune_titanic.Run(path), pd.read_csv(output_path)
        loss = compute_test_loss(predicted, labels, is_regression)
        score = run.scores["rmse" if is_regression else "log_loss"]
        row = {
            "table": entry["table"],
            "task": task,
            "time": seconds,
            "elapsed": elapsed_seconds,
            "trials": len(run.trials),
        }
        row |= {"loss": loss, "peer": reference, "ratio": loss / reference, "expected": score.expected / loss}
        row["in_interval"] = score.low <= loss <= score.high
        yield row | (
            {"covered": labels.astype(float).between(predicted.low, predicted.high).mean()} if is_regression else {}
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--time", type=float, nargs="+", default=[60])
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--order", metavar="COLUMN")
    parser.add_argument("--space")
    parser.add_argument("--spaces", type=Path, metavar="POOL", help="use starting trials chosen without each table")
    arguments, results = parser.parse_args(), []
    print(f"Seed {arguments.seed}")
    for entry in pd.read_csv(arguments.directory / "index.csv").to_dict("records"):
        if not arguments.only or entry["table"] in arguments.only:
            with tempfile.TemporaryDirectory() as temporary_directory:
                for row in measure_accuracy(entry, arguments, Path(temporary_directory)):
                    results.append(row)
                    cells = (
                        f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}"
                        for name, value in row.items()
                    )
                    print(" ", *cells, flush=True)

    for (task, seconds), rows in pd.DataFrame(results).groupby(["task", "time"]):
        print(
            f"{task}, --time {seconds:g}: {np.exp(np.log(rows.ratio).mean()):.3f} of the peer's loss, at worst {rows.ratio.max():.3f}"
        )
        print(
            f"  expected / test loss, median: {median(rows.expected):.3f} ({rows.expected.min():.3f} to {rows.expected.max():.3f})"
        )
        print(f"  test loss inside the interval: {rows.in_interval.sum()} of {len(rows)}")


if __name__ == "__main__":
    main()
