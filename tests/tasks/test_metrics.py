import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from tune_titanic.metrics.classification import apply_temperature_scaling, fit_inverse_temperature
from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.scaling import fit_scaling
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Labels


def make_classification_problem(rng, class_count, row_count=500):
    probabilities = rng.integers(1, 6, (row_count, class_count))
    calibration = Calibration(decision_weights=rng.uniform(0.5, 2, class_count))
    return (
        Classification(class_count=class_count),
        probabilities / probabilities.sum(axis=1, keepdims=True),
        rng.integers(class_count, size=row_count),
        calibration,
    )


def make_regression_problem(rng, row_count=500):
    y = rng.lognormal(3, 1, row_count)
    task = Regression(scaling=fit_scaling(y))
    standard = task.scaling.to_standard(y * rng.lognormal(0, 0.2, row_count))
    return task, np.stack([standard, standard * 0, standard**2], axis=1), y, Calibration()


@pytest.mark.parametrize("class_count", [2, 4])
def test_class_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    (task, probabilities, y, calibration), weights = (
        make_classification_problem(rng, class_count),
        {"sample_weight": rng.uniform(0.1, 3, 500)},
    )
    predicted_classes, ranking_scores = (
        task.decode_predictions(probabilities, calibration),
        probabilities[:, 1] if class_count == 2 else probabilities,
    )
    expected = {
        "error": metrics.zero_one_loss(y, predicted_classes, **weights),
        "log_loss": metrics.log_loss(y, probabilities, **weights),
        "accuracy": metrics.accuracy_score(y, predicted_classes, **weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted_classes, **weights),
        "f1": metrics.f1_score(y, predicted_classes, average="binary" if class_count == 2 else "macro", **weights),
        "auc": metrics.roc_auc_score(y, ranking_scores, multi_class="ovr", **weights),
        "average_precision": metrics.average_precision_score(y, ranking_scores, **weights),
    }
    labels = Labels(y, weights["sample_weight"])
    assert {
        name: task.compute_score(name, probabilities, labels, calibration) for name in task.metrics
    } == pytest.approx(expected)


def test_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    (task, predictions, y, calibration), weights = (
        make_regression_problem(rng),
        {"sample_weight": rng.uniform(0.1, 3, 500)},
    )
    values = task.decode_predictions(predictions, calibration)
    expected = {
        "rmse": metrics.root_mean_squared_error(y, values, **weights),
        "mae": metrics.mean_absolute_error(y, values, **weights),
        "rmsle": metrics.root_mean_squared_log_error(y, values, **weights),
        "r2": metrics.r2_score(y, values, **weights),
    }
    labels = Labels(y, weights["sample_weight"])
    assert {name: task.compute_score(name, predictions, labels, calibration) for name in task.metrics} == pytest.approx(
        expected
    )


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([None, 2, 3]))
def test_row_weights_score_like_repeated_rows(seed, class_count):
    rng = np.random.default_rng(seed)
    task, predictions, y, calibration = (
        make_classification_problem(rng, class_count, 40) if class_count else make_regression_problem(rng, 40)
    )
    repeat_counts = rng.integers(1, 4, 40)
    weighted = predictions, Labels(y, repeat_counts / repeat_counts.mean())
    repeated = predictions.repeat(repeat_counts, axis=0), Labels.create_unweighted(y.repeat(repeat_counts))
    assert task.compute_loss(*weighted) == pytest.approx(task.compute_loss(*repeated))
    for name in task.metrics:
        assert task.compute_score(name, *weighted, calibration) == pytest.approx(
            task.compute_score(name, *repeated, calibration)
        )


def test_f1_threshold_is_nearly_optimal():
    rng = np.random.default_rng(0)
    positive = 1 / (1 + np.exp(-rng.normal(-3, 1.5, 20_000)))
    probabilities, labels = (
        np.stack([1 - positive, positive], axis=1),
        Labels.create_unweighted((rng.random(20_000) < positive).astype(int)),
    )
    task = Classification(class_count=2, metric="f1")
    best = max(metrics.f1_score(labels.y, positive > threshold) for threshold in np.linspace(0.05, 0.6, 12))
    assert task.compute_score("f1", probabilities, labels, task.fit_decision_rule(probabilities, labels)) > best - 0.01


@given(st.floats(0.01, 0.99), st.integers(0, 1))
def test_explicit_threshold_overrides_metric(threshold, positive):
    task = Classification(class_count=2, positive=positive, threshold=threshold, metric="f1")
    probabilities = np.array([[threshold - 1e-6] * 2, [threshold + 1e-6] * 2])
    probabilities[:, 1 - positive] = 1 - probabilities[:, positive]
    assert task.decode_predictions(
        probabilities, task.fit_decision_rule(probabilities, Labels.create_unweighted(np.arange(2)))
    ).tolist() == [
        1 - positive,
        positive,
    ]


@pytest.mark.parametrize("inverse_temperature", [0.4, 1.0, 1.6])
def test_calibration_finds_the_true_temperature(inverse_temperature):
    rng = np.random.default_rng(0)
    true_probabilities = rng.dirichlet([1, 1, 1], 20_000).astype(np.float32)
    y = (true_probabilities.cumsum(axis=1)[:, :2] < rng.random((20_000, 1))).sum(axis=1)
    assert fit_inverse_temperature(
        apply_temperature_scaling(true_probabilities, 1 / inverse_temperature), Labels.create_unweighted(y)
    ) == pytest.approx(inverse_temperature, rel=0.05)
