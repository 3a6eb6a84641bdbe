"""Time the commands and their Python calls.

The sizes are a typical one and ten times its rows, columns or trials. Also time a search and a prediction on 1,000,000
rows.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import create_parser, make_synthetic_table, measure_command, time_command

import tune_titanic
from tune_titanic import Run
from tune_titanic.export.torch_module import TorchEnsemble
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing.derived import CombinedColumn
from tune_titanic.preprocessing.features import (
    SOFT_CLIP_LIMIT,
    LookupFeature,
    OrdinalFeature,
    QuantileFeature,
    ScaledFeature,
)

SIZES = {
    "typical": (2000, 20, 40),
    "10x rows": (20_000, 20, 40),
    "10x columns": (2000, 200, 40),
    "10x trials": (2000, 20, 400),
}
SMALL_NETS_SPACE = """
[parameters]
layers = { low = 1, high = 2 }
width = [32, 64]
init = "scaled"
embedding = ["scale", "ramps"]
embedding_size = 4
learning_rate = { low = 0.02, high = 0.2, log = true }
batch_size = 128
epochs = 6
calibrate = true
"""
LOAD_TIMING_CODE = "import time; start = time.perf_counter(); import tune_titanic, sys; tune_titanic.load(sys.argv[1]); print(time.perf_counter() - start)"


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_commands(directory: Path, row_count: int, column_count: int, trial_count: int, seed: int) -> dict[str, float]:
    table, space, output_path, bundle = (directory / name for name in ("table.csv", "space.toml", "out", "bundle"))
    frame = make_synthetic_table(row_count, column_count, seed)
    frame.to_csv(table, index=False)
    space.write_text(SMALL_NETS_SPACE)
    time_command(
        "search", table, "--target", "y", "--space", space, "--trials", trial_count, "--out", directory / "run"
    )
    run = Run(directory / "run")
    ensemble = tune_titanic.load(run.export(bundle).path)
    ensemble.predict(table)
    times = {
        "--help": time_command("--help"),
        "reading, Python": time_call(read_table, table),
        "trials": time_command("trials", run.path, "--csv"),
        "trials, Python": time_call(lambda: run.trials),
        "ensemble and report": time_command("ensemble", run.path),
        "ensemble and report, Python": time_call(run.ensemble),
        "predict": time_command("predict", bundle, table, "--out", output_path),
        "predict, Python": time_call(ensemble.predict, frame),
        "predict one row, Python": min(time_call(ensemble.predict, frame[row : row + 1]) for row in range(9)),
        "import and load, Python": float(subprocess.check_output([sys.executable, "-c", LOAD_TIMING_CODE, bundle])),
    }
    for export_format in ("bundle", "onnx", "oof", "space"):
        times[f"export {export_format}"] = time_command(
            "export", run.path, "--format", export_format, "--out", output_path, "--overwrite"
        )
        times[f"export {export_format}, Python"] = time_call(
            partial(run.export, overwrite=True), output_path, export_format
        )
    times["export --distill"] = time_command("export", run.path, "--distill", "--out", output_path)
    distilled, rows = tune_titanic.load(output_path), frame[:99].to_dict("records")
    times["predict a dict, distilled, Python"] = float(np.median([time_call(distilled.predict, row) for row in rows]))
    times["importance, Python"] = time_call(lambda: run.importance)
    times["best_params, Python"] = time_call(lambda: run.best_params)
    times["search --from --trials 1"] = time_command(
        "search", table, "--from", run.path, "--trials", 1, "--out", directory / "b"
    )
    return times | {"resume --trials 1": time_command("resume", run.path, "--trials", 1)}


def encode_categories(feature: OrdinalFeature | LookupFeature, column: pd.Series) -> np.ndarray:
    indices = pd.Index(feature.keys).get_indexer(column) % (len(feature.keys) + 1)
    return np.array(feature.table)[indices] if isinstance(feature, LookupFeature) else indices[:, None]


@torch.inference_mode()
def predict_with_pandas_and_torch(
    module: TorchEnsemble, ensemble: tune_titanic.Ensemble, table: Path, output_path: Path
) -> None:
    frame, columns = pd.read_csv(table), []
    for name, derived_column in ensemble.encoder.derived.items():
        if isinstance(derived_column, CombinedColumn):
            frame[name] = derived_column.compute_values(
                *(frame[operand].to_numpy(float) for operand in derived_column.operands)
            )
        else:
            frame[name] = encode_categories(derived_column.feature, frame[derived_column.feature.column]).ravel()
    for feature in ensemble.encoder.features:
        column = frame[feature.column]
        if isinstance(feature, ScaledFeature):
            z = (column.fillna(feature.fill) - feature.center) / feature.scale
            columns.append(z / np.sqrt(1 + (z / SOFT_CLIP_LIMIT) ** 2))
        elif isinstance(feature, QuantileFeature):
            columns.append(np.interp(column.fillna(feature.fill), feature.knots, feature.ranks))
        else:
            assert isinstance(feature, OrdinalFeature | LookupFeature)
            columns += list(encode_categories(feature, column).T)
    x = torch.from_numpy(np.stack(columns, axis=1, dtype=np.float32))
    probabilities = torch.cat([module(block) for block in x.split(4096)])
    pd.DataFrame(probabilities.numpy(), columns=ensemble.classes_).to_csv(output_path, index=False)


def measure_million_rows(directory: Path, seed: int) -> None:
    table = directory / "million.csv"
    make_synthetic_table(1_000_000, 50, seed).to_csv(table, index=False)
    seconds, _, _, gigabytes = measure_command(
        "search", table, "--target", "y", "--time", 120, "--out", directory / "million"
    )
    run = Run(directory / "million")
    print(
        f"Search on 1,000,000 x 50 with --time 120: {seconds:.1f} s, {gigabytes:.1f} GB, {run.trials.state.value_counts().to_dict()}"
    )
    seconds, _, gigabytes, _ = measure_command("predict", run.path, table, "--proba", "--out", directory / "ours.csv")
    print(f"predict with that run's {run.load().model_count} models: {seconds:.1f} s in {gigabytes:.1f} GB")
    compare_prediction(export_twenty_net_bundle(directory, seed), table, directory)
    time_command("export", directory / "small", "--distill", "--out", directory / "distilled")
    compare_prediction(directory / "distilled", table, directory)
    (directory / "long.csv").write_bytes((text := table.read_bytes()) + text.partition(b"\n")[2] * 5)
    seconds, _, gigabytes, _ = measure_command(
        "predict", directory / "distilled", directory / "long.csv", "--out", directory / "ours.csv"
    )
    print(f"predict 6,000,000 rows with 1 net: {seconds:.1f} s in {gigabytes:.2f} GB")


def export_twenty_net_bundle(directory: Path, seed: int) -> Path:
    """Export a bundle from a smaller table, for which inference takes longer than reading the file."""
    make_synthetic_table(10_000, 50, seed + 1).to_csv(directory / "small.csv", index=False)
    time_command(
        "search",
        directory / "small.csv",
        "--target",
        "y",
        "--space",
        "nets",
        "--time",
        15,
        "--out",
        directory / "small",
    )
    return Run(directory / "small").export(directory / "small.bundle", max_nets=20).path


def compare_prediction(model: Path, table: Path, directory: Path) -> None:
    """Time the complete `predict` command against pandas and torch, whose imports are not timed."""
    actual_path, expected_path, ensemble = directory / "ours.csv", directory / "theirs.csv", tune_titanic.load(model)
    seconds, _, gigabytes, _ = measure_command("predict", model, table, "--proba", "--out", actual_path)
    baseline_seconds = time_call(predict_with_pandas_and_torch, TorchEnsemble(ensemble), ensemble, table, expected_path)
    np.testing.assert_allclose(pd.read_csv(actual_path), pd.read_csv(expected_path), atol=1e-4)
    print(
        f"predict with {ensemble.model_count} nets: {seconds:.1f} s in {gigabytes:.2f} GB, against {baseline_seconds:.1f} s: {baseline_seconds / seconds:.1f}x"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=["sizes", "million"])
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the million-row run")
    arguments, times = parser.parse_args(), {}
    print(f"Seed {arguments.seed}")
    if arguments.only != "million":
        for name, size in SIZES.items():
            with tempfile.TemporaryDirectory() as temporary_directory:
                times[name] = time_commands(Path(temporary_directory), *size, arguments.seed)
        print(pd.DataFrame(times).round(4).to_string())
    if arguments.only != "sizes":
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_million_rows(arguments.keep or Path(temporary_directory), arguments.seed)


if __name__ == "__main__":
    main()
