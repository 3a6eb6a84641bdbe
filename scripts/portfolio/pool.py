"""A pool of trained configurations: their validation predictions, test predictions and seconds on each table."""

import hashlib
import json
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.preparation import prepare_dataset
from tune_titanic.datasets.selection import select_columns
from tune_titanic.io.reader import read_table
from tune_titanic.learners.base import DivergedError, TrialSpec, get_planner_class
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.schema.options import ColumnOptions, Validation
from tune_titanic.schema.row_weights import extract_weighted_labels
from tune_titanic.utils.arrays import Floats, Labels

FOLD_COUNT = 5
_ROW_BUDGET = 7500
"""A table trains on `_ROW_BUDGET // row_count` of its folds, and on at least one."""

Configuration = dict[str, Any]
"""A `learner` name, and values for that learner's section of a search space."""


def hash_configuration(configuration: Configuration) -> str:
    return hashlib.sha256(json.dumps(configuration, sort_keys=True).encode()).hexdigest()[:12]


def read_table_index(directory: Path, only: list[str] | None = None) -> list[dict[Any, Any]]:
    """Read the `index.csv` of `directory` (see `benchmarks/accuracy.py`), optionally only the tables in `only`."""
    entries = pd.read_csv(directory / "index.csv").to_dict("records")
    return [entry for entry in entries if not only or entry["table"] in only]


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    test_x: Floats
    test_labels: Labels

    @classmethod
    def from_index_entry(cls, directory: Path, entry: dict[Any, Any], fold_count: int | None = None) -> "Problem":
        column_options, table_directory = ColumnOptions(entry["target"], task=entry["task"]), directory / entry["table"]
        selection = select_columns(read_table(table_directory / "train.csv"), None, column_options, "titanic")
        prepared = prepare_dataset(selection, Validation(folds=FOLD_COUNT), families=get_args(InputFamily))
        dataset, schema = prepared.dataset, selection.schema
        folds = dataset.plan.fixed[: fold_count or max(1, _ROW_BUDGET // len(dataset.labels))]
        with warnings.catch_warnings(action="ignore"):
            test = schema.open_table(table_directory / "test.csv")
            labels = extract_weighted_labels(test, schema.target, None, schema.decimal)
        dataset = replace(dataset, x=dataset.x[: len(folds)], plan=replace(dataset.plan, fixed=folds))
        return cls(dataset, prepared.encoder.encode(test), labels)

    def train_configuration(self, configuration: Configuration, max_seconds: float) -> dict[str, Any]:
        """Train `configuration`. Return its predictions and seconds, or an empty dict if it diverged.

        The seconds are extrapolated to `FOLD_COUNT` folds. The trial is sized to take at most `max_seconds` at a slow
        machine's throughput.
        """
        values = {name: value for name, value in configuration.items() if name not in ("learner", "seed")}
        planner_class = get_planner_class(configuration["learner"])
        fold_fraction = len(self.dataset.plan.fixed) / FOLD_COUNT
        planner = planner_class(self.dataset, 6 * max_seconds * fold_fraction)
        hyperparameters, _ = planner.fit_params_to_budget(
            planner.adapt_params_to_data(planner_class.resolve_space_params(values)), "cpu", np.inf, 1
        )
        spec = TrialSpec(configuration["learner"], hyperparameters, int(hash_configuration(configuration)[:7], 16))
        start = time.process_time()
        try:
            training, _ = planner_class.start_training(self.dataset, spec, "cpu")
            training.train_until(1)
            result = training.finish_training()
        except DivergedError:
            return {}
        seconds = (time.process_time() - start) / fold_fraction
        return {"validation": result.validation, "test": result.model.predict(self.test_x), "seconds": seconds}
