"""Measure disk usage, and the speedup and loss of `--distill` and `--max-nets`, on the tables of `accuracy.py`."""

import time
import warnings
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import pandas as pd
from accuracy import compute_test_loss
from common import create_parser, time_command

import tune_titanic
from tune_titanic import Ensemble, Run

_TIMED_ROW_COUNT = 16_000


def compute_model_loss(model: Ensemble, test: pd.DataFrame, labels: pd.Series, is_regression: bool) -> float:
    if is_regression:
        return compute_test_loss(pd.DataFrame({labels.name: model.predict(test)}), labels, is_regression)
    return compute_test_loss(
        pd.DataFrame(model.predict_proba(test), columns=model.target.to_arrow(np.arange(model.task.width)).to_pylist()),
        labels,
        is_regression,
    )


def measure_median_latency(model: Ensemble, tables: list[Any]) -> float:
    times = []
    for table in tables:
        start = time.perf_counter()
        model.predict(table)
        times.append(time.perf_counter() - start)
    return median_low(times)


def measure_exports(run: Run, test_file: Path, target: str, output_path: Path) -> dict[str, float]:
    full_model, test = run.load(), pd.read_csv(test_file)
    labels, is_regression = pd.read_csv(test_file, dtype=str, keep_default_na=False)[target], "rmse" in run.scores
    name, loss = "rmse" if is_regression else "log_loss", compute_model_loss(full_model, test, labels, is_regression)
    row = {"run MB": sum(path.stat().st_size for path in run.path.rglob("*")) / 1e6}
    row |= {"bundle MB": run.export(output_path).path.stat().st_size / 1e6, "nets": full_model.model_count}
    limited_export = run.export(output_path, max_nets=5)
    row["5 nets: printed"] = limited_export.scores[name].expected / run.scores[name].expected
    row["5 nets: loss"] = compute_model_loss(tune_titanic.load(output_path), test, labels, is_regression) / loss

    start = time.perf_counter()
    exported = run.export(output_path, distill=True)
    row["distill s"], distilled = time.perf_counter() - start, tune_titanic.load(output_path)
    row["printed"] = exported.scores[name].expected / run.scores[name].expected
    row["loss"] = compute_model_loss(distilled, test, labels, is_regression) / loss
    row["expected/test"] = exported.scores[name].expected / (row["loss"] * loss)
    large_table, records = test.sample(_TIMED_ROW_COUNT, replace=True, random_state=0), test[:101].to_dict("records")
    row["faster"] = measure_median_latency(full_model, [large_table]) / measure_median_latency(
        distilled, [large_table] * 3
    )
    row["row ms"] = 1000 * measure_median_latency(distilled, records)
    return row | {"faster, one row": 1000 * measure_median_latency(full_model, records[:21]) / row["row ms"]}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", type=Path, help="a directory for the runs; existing runs are reused")
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    arguments, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore", tune_titanic.DataWarning)
    for table, target, task in pd.read_csv(arguments.directory / "index.csv")[["table", "target", "task"]].to_numpy():
        if not arguments.only or table in arguments.only:
            if not (path := arguments.runs / table).exists():
                options = ("--target", target, "--task", task, "--seed", arguments.seed, "--out", path)
                time_command("search", arguments.directory / table / "train.csv", *options)
            rows[table] = measure_exports(
                Run(path), arguments.directory / table / "test.csv", target, arguments.runs / "bundle"
            )
    results = pd.DataFrame(rows).T
    print(pd.concat([results, results.agg(["median", "min", "max"])]).round(3).to_string())


if __name__ == "__main__":
    main()
