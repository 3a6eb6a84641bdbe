"""Testing whether shuffled validation scores hold for the last rows of an apparently ordered table."""

import numpy as np

from tune_titanic.ensemble.manifest import OrderCheck
from tune_titanic.ensemble.predictions import StoredPredictions
from tune_titanic.ensemble.score_estimation import Score, compute_scores_with_intervals
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tasks.task import Calibration

_TOLERANCE_FACTOR = 1.05
"""The check trains on fewer rows than a fold does, which raises the error slightly on any table."""


def check_order(
    stored_predictions: StoredPredictions, records: list[TrialRecord], order: str, calibration: Calibration
) -> OrderCheck | None:
    """Compare the checked trials' scores on the last rows with their shuffled scores. Return None without a check."""
    dataset, checked_records = (
        stored_predictions.dataset,
        [record for record in records if record.checks and record.state == "complete"],
    )
    if dataset.plan.temporal_check is None or not checked_records:
        return None
    best_loss = min(record.loss or 0 for record in checked_records)
    checked_records = [record for record in checked_records if (record.loss or 0) <= 1.5 * best_loss]
    task, rows, candidates = (
        dataset.task,
        dataset.plan.temporal_check.validation,
        stored_predictions.load_candidates(checked_records),
    )
    shuffled = task.compute_scores(candidates.predictions.mean(axis=0), candidates.labels, calibration)
    last_row_predictions = np.mean(
        [stored_predictions.read_predictions(record.number, "last_rows", len(rows)) for record in checked_records],
        axis=0,
    )
    last_rows = compute_scores_with_intervals(
        task, last_row_predictions, dataset.labels[rows], dataset.plan.groups[rows], calibration
    )
    error_names = [
        name for name in shuffled if task.get_metric(name).min_value == 0 and not task.get_metric(name).higher_is_better
    ]
    is_worse = any(last_rows[name].low > _TOLERANCE_FACTOR * shuffled[name] for name in error_names)
    return OrderCheck(order=order, row_count=len(rows), shuffled=shuffled, last_rows=last_rows, is_worse=is_worse)


def merge_order_check_scores(scores: dict[str, Score], check: OrderCheck) -> dict[str, Score]:
    """Return the scores of the last rows in `check`, with intervals that also cover `scores`.

    It is unknown whether new rows will be later than the training rows or drawn from the same period.
    """
    return {
        name: Score(
            expected=last_rows_score.expected,
            low=min(scores[name].low, last_rows_score.low),
            high=max(scores[name].high, last_rows_score.high),
            validation=scores[name].validation,
        )
        for name, last_rows_score in check.last_rows.items()
    }
