"""Stacking: an MLP whose inputs include the class probabilities of earlier trials, its bases.

It trains on their out-of-fold predictions. For new rows, it receives their mean over the folds.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.preprocessing.encoded_columns import EncodedColumn
from tune_titanic.storage.records import TrialRecord
from tune_titanic.utils.arrays import Floats

PROBABILITY_EPSILON, LOG_PROBABILITY_SCALE = 1e-3, 0.5
_MIN_ERROR_COUNT = 50


def can_stack(dataset: Dataset) -> bool:
    """Return whether `dataset` is a classification with an out-of-fold prediction for every row.

    Stacking does not improve regression.
    """
    is_covered = dataset.plan.is_shared and len(dataset.plan.get_predictable_rows()) == len(dataset.labels)
    return is_covered and dataset.task.name == "classification"


def has_enough_errors(records: Iterable[TrialRecord], row_count: int) -> bool:
    """Return whether the best unstacked trial makes enough errors for stacking to be validated.

    The bases that predict a fold's training rows were trained on its validation rows, so a stacked net indirectly sees
    their labels. That corrects a few rows, which on a nearly separable table is the whole validation loss.
    """
    errors = [record.error or 0 for record in records if record.state == "complete" and not record.bases]
    return min(errors, default=0) * row_count >= _MIN_ERROR_COUNT


def encode_probabilities(probabilities: Any, log: Callable[[Any], Any] = np.log) -> Any:
    """Return scaled log `probabilities`, in NumPy or torch."""
    return LOG_PROBABILITY_SCALE * (log(probabilities + PROBABILITY_EPSILON) + 1)


def append_base_predictions(x: Floats, bases: Sequence[Floats]) -> Floats:
    """Append the encoded predictions of `bases` as columns to `x`, an encoded table or a stack of its views."""
    columns = [np.broadcast_to(encode_probabilities(base), (*x.shape[:-1], base.shape[1])) for base in bases]
    return np.concatenate([x, *columns], axis=-1) if bases else x


def build_stacking_dataset(dataset: Dataset, bases: Sequence[Floats]) -> Dataset:
    """Return `dataset` extended by `bases`, the validation predictions of a stacked trial's bases."""
    added_column_count, plan = sum(base.shape[1] for base in bases), dataset.plan
    if not added_column_count:
        return dataset
    splits = [
        split if split.ranks is None else split._replace(ranks=np.pad(split.ranks, (0, added_column_count)))
        for split in plan.splits_with_check
    ]
    columns = [*dataset.columns, *[EncodedColumn("plain", 0)] * added_column_count]
    return replace(
        dataset, x=append_base_predictions(dataset.x, bases), columns=columns, plan=plan.replace_splits(splits)
    )
