import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_titanic.ensemble.score_estimation import estimate_scores
from tune_titanic.ensemble.weighting import Candidates, GreedySelection, LogOddsWeighting, compute_log_odds_weights
from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.scaling import fit_scaling
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Labels


def make_binary_candidates(logits, y, row_weights=None):
    probabilities = 1 / (1 + np.exp(-logits))
    labels = Labels(y.astype(np.int32), np.ones(len(y)) if row_weights is None else row_weights)
    return Candidates(
        Classification(class_count=2),
        np.stack([1 - probabilities, probabilities], -1).astype(np.float32),
        labels,
        np.arange(len(y)),
    )


def make_regression_candidates(values, y, metric=None):
    task = Regression(scaling=fit_scaling(y), metric=metric)
    standard = task.scaling.to_standard(values)
    predictions = np.stack([standard, standard * 0, standard**2], -1).astype(np.float32)
    return Candidates(task, predictions, Labels.create_unweighted(y), np.arange(len(y)))


def make_candidates_with_errors(*error_counts):
    return make_binary_candidates(
        np.array([np.where(np.arange(100) < count, -2.0, 2.0) for count in error_counts]), np.ones(100)
    )


def make_unit_counts(row_count):
    return np.ones(row_count, int)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=9), st.integers(2, 9))
def test_log_odds_weights_are_normalized_and_decrease_with_error(errors, class_count):
    weights = compute_log_odds_weights(np.sort(errors), 91, class_count)
    assert weights.sum() == pytest.approx(1)
    assert weights.min() >= 0
    assert (np.diff(weights) <= 0).all()


def test_cutoff_is_inclusive_and_zero_error_has_finite_weight():
    weights = LogOddsWeighting(make_candidates_with_errors(0, 10, 20, 21), cutoff=0.2)(make_unit_counts(100)).weights
    odds = np.log(np.sqrt([199, 9, 4, 1]))
    np.testing.assert_allclose(weights, odds / odds.sum())


def test_multiclass_error_above_half_can_have_positive_weight():
    np.testing.assert_allclose(
        compute_log_odds_weights(np.array([0.5, 0.6, 0.8]), 100, 4) * np.log(6), np.log([3, 2, 1])
    )


def test_default_cutoff_selects_trials_within_a_standard_error():
    assert (
        LogOddsWeighting(make_candidates_with_errors(40, 44, 46), cutoff=None)(make_unit_counts(100)).weights > 0
    ).tolist() == [
        True,
        True,
        False,
    ]


def test_greedy_combines_complementary_trials():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(0, 1.5, (3, 4000))
    y = rng.logistic(size=4000) < a + b
    candidates = make_binary_candidates(np.array([0.75 * a, 0.75 * b, noise]), y)
    mixture, loss = GreedySelection(candidates)(make_unit_counts(4000)), candidates.task.compute_loss
    np.testing.assert_allclose(mixture.weights, [0.5, 0.5, 0], atol=0.07)
    assert (
        loss(mixture.blend_predictions(candidates)[0], candidates.labels)
        < loss(make_binary_candidates(a + b, y).predictions, candidates.labels) + 0.02
    )
    assert np.count_nonzero(GreedySelection(candidates, max_members=1)(make_unit_counts(4000)).weights) == 1


@pytest.mark.parametrize("metric", Regression.metrics)
def test_greedy_cancels_errors_and_ignores_isolated_extreme_values(metric):
    rng = np.random.default_rng(0)
    signal, shared_noise, *noise = rng.normal(0, 1, (8, 3000))
    y = np.where(np.arange(3000) < (0 if metric == "rmsle" else 2), 1e6, 20 + 2 * signal)
    values = 20 + 2 * signal + np.array([shared_noise, -2 * shared_noise, *(1 + np.array(noise))])
    np.testing.assert_allclose(
        GreedySelection(make_regression_candidates(values, y, metric))(make_unit_counts(3000)).weights[:2],
        [2 / 3, 1 / 3],
        atol=0.07,
    )


def test_regression_ensemble_includes_member_with_error_estimate():
    y, noise = np.random.default_rng(0).normal(size=(2, 500))
    candidates = make_regression_candidates(np.array([y, y + noise]), y)
    assert GreedySelection(candidates)(make_unit_counts(500)).weights.tolist() == [1, 0]
    candidates.predictions[1, :, 1] = 0.5
    assert GreedySelection(candidates)(make_unit_counts(500)).weights.tolist() == [29 / 30, 1 / 30]


@pytest.mark.parametrize("method", [GreedySelection, lambda candidates: LogOddsWeighting(candidates, 0.45)])
def test_row_weights_select_like_repeated_rows(method):
    rng = np.random.default_rng(0)
    y, sample_counts = rng.integers(2, size=300), rng.integers(1, 5, 300)
    logits = (
        2 * y
        - 1
        + rng.normal(0, 2, (8, 300)) * np.where(np.arange(8)[:, None] < 4, sample_counts, 5 - sample_counts) / 2
    )
    weighted = method(make_binary_candidates(logits, y, sample_counts / sample_counts.mean()))(make_unit_counts(300))
    repeated = method(make_binary_candidates(logits.repeat(sample_counts, axis=1), y.repeat(sample_counts)))(
        make_unit_counts(sample_counts.sum())
    )
    np.testing.assert_allclose(weighted.weights, repeated.weights, atol=0.034)
    assert (
        weighted.weights[4:].sum()
        > method(make_binary_candidates(logits, y))(make_unit_counts(300)).weights[4:].sum() + 0.04
    )


@pytest.mark.parametrize("method", ["greedy", "log-odds"])
def test_score_estimate_corrects_selection_bias_for_classification(method):
    results = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=150, dtype=np.int32)
        random_candidates = make_binary_candidates(rng.normal(size=(200, 150)), y)
        weighting = (
            GreedySelection(random_candidates) if method == "greedy" else LogOddsWeighting(random_candidates, None)
        )
        error = estimate_scores(random_candidates, weighting, weighting(make_unit_counts(150)), Calibration())["error"]
        results.append((error.validation, error.expected, error.high - error.low))
    validation, expected, width = np.mean(results, axis=0)
    assert validation < 0.37
    assert expected == pytest.approx(0.5, abs=0.04)
    assert width == pytest.approx(0.15, abs=0.03)


def test_score_estimate_corrects_selection_bias_for_regression():
    rng = np.random.default_rng(0)
    random_candidates = make_regression_candidates(rng.normal(size=(80, 100)), rng.normal(size=100))
    weighting = GreedySelection(random_candidates)
    r2 = estimate_scores(random_candidates, weighting, weighting(make_unit_counts(100)), Calibration())["r2"]
    assert r2.validation > 0.1
    assert r2.expected < 0.02
