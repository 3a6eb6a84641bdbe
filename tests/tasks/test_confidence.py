"""Probabilities and score intervals on rows with few errors or none."""

import numpy as np
import pytest
from scipy.stats import binomtest

from tune_titanic.ensemble.score_estimation import compute_scores_with_intervals
from tune_titanic.ensemble.stacking import has_enough_errors
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Labels

TASK = Classification(class_count=2)


def make_predictions(row_count, error_count, margin=8.0):
    y = np.arange(row_count) % 2
    positive = 1 / (1 + np.exp(-margin * (2 * (y ^ (np.arange(row_count) < error_count)) - 1)))
    return np.stack([1 - positive, positive], axis=1).astype(np.float32), Labels.create_unweighted(y)


@pytest.mark.parametrize("row_count", [100, 1000, 10_000])
def test_confidence_without_errors_is_bounded_by_row_count(row_count):
    predictions, labels = make_predictions(row_count, 0)
    calibrated = TASK.apply_temperature_scaling(predictions, TASK.fit_inverse_temperature(predictions, labels))
    assert 0.3 < calibrated.min() * row_count < 3


@pytest.mark.parametrize("error_count", [0, 1, 5, 100])
def test_error_rate_upper_bound_matches_wilson_interval(error_count):
    score = compute_scores_with_intervals(TASK, *make_predictions(700, error_count), np.arange(700), Calibration())[
        "error"
    ]
    assert score.high == pytest.approx(binomtest(error_count, 700).proportion_ci(method="wilson").high, rel=0.15)
    assert score.low <= error_count / 700


@pytest.mark.parametrize(("error", "expected"), [(0.003, False), (0.2, True)])
def test_stacking_needs_validation_errors(error, expected):
    assert has_enough_errors([TrialRecord(0, 0, {}, 1, "", state="complete", scores={"error": error})], 700) == expected
