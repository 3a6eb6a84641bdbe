"""One row per trial, for the terminal, CSV, DataFrames and the dashboard."""

import csv
import sys
from collections.abc import Iterable
from typing import Any

from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tasks.catalog import TASKS
from tune_titanic.utils.formatting import format_score

_HYPERPARAMETER_COLUMNS = (
    "optimizer",
    "batch_size",
    "learning_rate",
    "schedule",
    "momentum",
    "weight_decay",
    "dropout",
    "embedding",
)
_METADATA_COLUMNS = ("reason", "device", "worker", "seed", "seconds")


def _get_score_names(directory: RunDirectory) -> tuple[str, ...]:
    settings = directory.settings
    metric_name = settings.user_metric.name if settings.user_metric else settings.metric
    return tuple(dict.fromkeys([*TASKS[settings.task].trial_score_names, *filter(None, [metric_name])]))


def _list_trial_columns(directory: RunDirectory, records: list[TrialRecord]) -> list[str]:
    score_columns = [
        *_get_score_names(directory),
        *(f"train_{name}" for name in TASKS[directory.settings.task].trial_score_names),
    ]
    leading_columns = ("trial", "state", "net", *_HYPERPARAMETER_COLUMNS[:2], "epochs", "train_seconds")
    fixed_columns = [
        *leading_columns,
        *score_columns,
        "weight",
        *_METADATA_COLUMNS,
        *_HYPERPARAMETER_COLUMNS[2:],
        "epochs_all_nets",
        "epochs_per_net",
        "learner",
        *(["traceback"] if any(record.traceback for record in records) else []),
    ]
    representatives = {(record.learner, *record.hyperparameters): record for record in records if record.net}
    param_columns = (name for record in representatives.values() for name in _get_param_values(record))
    return list(dict.fromkeys([*fixed_columns, *param_columns]))


def _get_param_values(record: TrialRecord) -> dict[str, Any]:
    """Return the hyperparameters by column name, which must differ from the record's own columns."""
    renamed = {"epochs": "planned_epochs_per_net"}
    if record.learner not in BUILT_IN_LEARNERS:
        renamed = {name: f"param_{name}" for name in (*vars(record), "trial", "weight", "error")} | renamed
    return {renamed.get(name, name): value for name, value in record.values.items()}


def build_trial_row(record: TrialRecord, weights: dict[int, float], columns: Iterable[str]) -> dict[str, Any]:
    values = _get_param_values(record) | vars(record) | record.scores
    values |= {"trial": record.number, "weight": weights.get(record.number, 0.0)}
    values |= {"epochs_all_nets": record.epochs, "epochs_per_net": record.curve[-1][0] if record.curve else None}
    return {name: values.get(name) for name in columns}


def build_trial_rows(directory: RunDirectory) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the rows of the run in `directory`, and the column names."""
    weights, records = directory.read_member_weights(), directory.load_records()
    columns = _list_trial_columns(directory, records)
    return [build_trial_row(record, weights, columns) for record in records], columns


def print_trials(directory: RunDirectory, *, as_csv: bool) -> None:
    rows, columns = build_trial_rows(directory)
    if as_csv:
        writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return
    printed_columns = ["trial", "state", "net", "optimizer", "epochs", *_get_score_names(directory), "weight", "reason"]
    cells = [printed_columns, *([format_cell(name, row[name]) for name in printed_columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells))


def format_cell(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if name == "epochs" else f"{value:.4f}" if name == "weight" else format_score(value)
    return "" if value is None else str(value)
