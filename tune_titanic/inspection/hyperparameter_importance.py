"""Hyperparameter importance: the fraction of the variance in the trials' ranks that each explains alone."""

from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd

from tune_titanic.datasets.dataset import Dataset, InputOptions
from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.utils.formatting import round_significant

MIN_TRIAL_COUNT = 10
_MAX_DISCRETE_VALUES, _BIN_COUNT = 7, 3
_MIN_EXPLAINED_VARIANCE, _MAX_REPORTED_PER_LEARNER = 0.02, 6


class HyperparameterImportance(NamedTuple):
    learner: str
    name: str
    explained_variance: float
    best_value: str
    """The value or the range whose trials rank best."""


def _find_inactive_input_params(dataset: Dataset) -> list[str]:
    """Return the names of the input hyperparameters that change no model input on `dataset`."""
    defaults, alternatives = InputOptions(), {"parts": False, "columns": 1} | dict.fromkeys(get_args(InputFamily), True)
    roles, present_roles = {"plain", "scaled", "ranked"}, {column.role for column in dataset.columns}
    inputs = dataset.select_inputs(roles, defaults)
    return [name for name in ("many_levels", "value_rates") if not present_roles & {name, name.removesuffix("s")}] + [
        name
        for name, value in alternatives.items()
        if dataset.select_inputs(roles, defaults.model_copy(update={name: value})) == inputs
    ]


def compute_hyperparameter_importances(records: list[TrialRecord], dataset: Dataset) -> list[HyperparameterImportance]:
    """Return each learner's most important hyperparameters. `records` rank by objective, with pruned trials last."""
    ranked_records = [
        record
        for record in records
        if (record.state == "complete" or record.reason == StopReason.EARLY_STOPPING) and not record.bases
    ]
    importances, inactive_params = [], _find_inactive_input_params(dataset)
    for learner in dict.fromkeys(record.learner for record in ranked_records):
        learner_records = [record for record in ranked_records if record.learner == learner]
        learner_records.sort(key=lambda record: (record.state != "complete", record.objective))
        table = pd.DataFrame(
            [record.values for record in learner_records] if len(learner_records) >= MIN_TRIAL_COUNT else []
        )
        table = table.drop(columns=inactive_params if learner in BUILT_IN_LEARNERS else [], errors="ignore")
        if learner == "nets" and len(table):
            table["frequency"] = table.frequency.where(table.embedding == "waves")
            table["embedding_size"] = table.embedding_size.where(table.embedding.isin(["ramps", "waves"]))
            table["width"] = [max(record.hyperparameters["hidden"]) for record in learner_records]
        learner_importances = [
            HyperparameterImportance(learner, name, *_compute_explained_variance(values.dropna()))
            for name, values in table.items()
            if values.nunique() > 1 and values.count() >= MIN_TRIAL_COUNT
        ]
        learner_importances.sort(key=lambda importance: -importance.explained_variance)
        importances += [
            importance for importance in learner_importances if importance.explained_variance >= _MIN_EXPLAINED_VARIANCE
        ][:_MAX_REPORTED_PER_LEARNER]
    return importances


def _compute_explained_variance(values: Any) -> tuple[float, str]:
    """Return omega squared and a description of the best group, for `values` in order of trial rank.

    Omega squared subtracts the variance that any grouping explains by chance.
    """
    is_range = values.dtype.kind in "if" and values.nunique() > _MAX_DISCRETE_VALUES
    keys = (
        np.searchsorted(np.nanquantile(values, np.arange(1, _BIN_COUNT) / _BIN_COUNT), values) if is_range else values
    )
    groups, ranks = pd.factorize(keys, use_na_sentinel=False)[0], np.arange(len(values)) - (len(values) - 1) / 2
    counts, sums = np.bincount(groups), np.bincount(groups, ranks)
    total_squares, between_squares = ranks @ ranks, (sums**2 / counts).sum()
    within_variance = (total_squares - between_squares) / max(len(values) - len(counts), 1)
    best_values = values[groups == np.argmin(sums / (counts + 1))]
    bounds = (best_values.min(), best_values.max()) if is_range else (best_values.iloc[0],)
    description = " to ".join(
        dict.fromkeys(
            f"{round_significant(bound, 3):g}" if isinstance(bound, float) else str(bound) for bound in bounds
        )
    )
    return float(
        (between_squares - (len(counts) - 1) * within_variance) / (total_squares + within_variance)
    ), description
