"""The classification task. A prediction is one probability per class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tune_titanic.metrics import classification as class_scores
from tune_titanic.metrics.classification import MIN_PROBABILITY, compute_confusion_matrix, compute_log_loss
from tune_titanic.metrics.definition import MetricDefinition
from tune_titanic.tasks.decision_search import fit_decision_weights
from tune_titanic.tasks.links import Link, OutputCorrection, SoftmaxLink, TargetScale
from tune_titanic.tasks.task import Calibration, GainEstimator, Task
from tune_titanic.utils.arrays import Doubles, Floats, Labels

PredictedClasses = NDArray[np.integer]


def _compute_error_rate(task: "Classification", predicted_classes: PredictedClasses, labels: Labels) -> float:
    return labels.compute_weighted_mean(predicted_classes != labels.y)


def _compute_accuracy(task: "Classification", predicted_classes: PredictedClasses, labels: Labels) -> float:
    return labels.compute_weighted_mean(predicted_classes == labels.y)


def _compute_balanced_accuracy(task: "Classification", predicted_classes: PredictedClasses, labels: Labels) -> float:
    counts = compute_confusion_matrix(predicted_classes, labels, task.class_count)
    present = counts.any(axis=1)
    return float((counts.diagonal()[present] / counts.sum(axis=1)[present]).mean())


def _compute_f1(task: "Classification", predicted_classes: PredictedClasses, labels: Labels) -> float:
    counts = compute_confusion_matrix(predicted_classes, labels, task.class_count)
    by_class = 2 * counts.diagonal() / np.maximum(counts.sum(axis=0) + counts.sum(axis=1), 1e-30)
    return float(by_class[task.get_scored_classes(labels)].mean())


def _compute_ranking_metric(
    score: Callable[..., float], task: "Classification", probabilities: Floats, labels: Labels
) -> float:
    by_class = [
        score(probabilities[:, class_index], labels.y == class_index, labels.row_weights)
        for class_index in task.get_scored_classes(labels)
    ]
    return float(np.mean(by_class))


_define_fraction_metric = partial(MetricDefinition, higher_is_better=True, max_value=1.0)


@dataclass(frozen=True, kw_only=True)
class Classification(Task):
    name = "classification"
    metrics: ClassVar = {
        "error": MetricDefinition("error", _compute_error_rate, max_value=1.0),
        "log_loss": MetricDefinition(
            "log loss", lambda _, *arguments: compute_log_loss(*arguments), input_kind="probabilities"
        ),
        "accuracy": _define_fraction_metric("accuracy", _compute_accuracy),
        "balanced_accuracy": _define_fraction_metric("balanced accuracy", _compute_balanced_accuracy),
        "auc": _define_fraction_metric(
            "AUC", partial(_compute_ranking_metric, class_scores.compute_auc), input_kind="probabilities"
        ),
        "f1": _define_fraction_metric("F1", _compute_f1),
        "average_precision": _define_fraction_metric(
            "average precision",
            partial(_compute_ranking_metric, class_scores.compute_average_precision),
            input_kind="probabilities",
        ),
    }
    default_score_names = trial_score_names = ("error", "log_loss")
    rules = ("greedy", "log-odds")
    baseline_name = "Majority-class baseline"
    max_error = 1.0
    losses = ("cross-entropy", "squared-error")
    loss_label = "log loss"
    error_label = "error"

    class_count: int
    positive: int = 1
    threshold: float | None = None
    """The user's minimum probability for predicting the positive class, if any."""

    @property
    def output_count(self) -> int:
        return self.class_count

    @property
    def width(self) -> int:
        return self.class_count

    @property
    def supports_threshold(self) -> bool:
        return self.class_count == 2

    def get_scored_classes(self, labels: Labels) -> NDArray[np.integer]:
        """Return the classes over which AUC, F1 and average precision are averaged: the positive one of two, or all."""
        return np.array([self.positive]) if self.class_count == 2 else np.flatnonzero(np.bincount(labels.y))

    def create_link(self, scale: TargetScale) -> Link:
        return SoftmaxLink()

    def are_labels_valid(self, y: NDArray[Any]) -> bool:
        return bool(y.dtype.kind == "i" and y.min() >= 0 and y.max() < self.class_count)

    def compute_strata(self, y: NDArray[Any], bin_count: int) -> NDArray[np.integer]:
        return y

    def sum_targets_by_category(self, keys: NDArray[np.integer], key_count: int, labels: Labels) -> Doubles:
        cells = np.bincount(keys * self.class_count + labels.y, labels.row_weights, key_count * self.class_count)
        return cells.reshape(key_count, self.class_count).astype(float)

    def compute_loss(self, predictions: Floats, labels: Labels) -> float:
        return compute_log_loss(predictions, labels)

    def compute_trial_scores(self, predictions: Floats, labels: Labels) -> dict[str, float]:
        return {
            "error": _compute_error_rate(self, predictions.argmax(axis=1), labels),
            "log_loss": compute_log_loss(predictions, labels),
        }

    def fit_correction(self, outputs: Floats, link: Link, labels: Labels) -> OutputCorrection:
        return OutputCorrection(
            class_scores.fit_inverse_temperature(outputs, labels), np.zeros(self.class_count, np.float32)
        )

    def create_gain_estimator(self, candidates: Floats, labels: Labels) -> GainEstimator:
        """Return an estimator that uses the gradient of the temperature-scaled blend's log loss."""
        by_class = candidates.transpose(0, 2, 1).reshape(len(candidates), -1)
        label_indices, row_weights = (
            labels.y * len(labels) + np.arange(len(labels)),
            labels.row_weights.astype(np.float32),
        )

        def estimate_gains(counts: Doubles, mean: Floats, scaled_mean: Floats) -> NDArray[np.floating]:
            if not counts.any():
                return np.log(by_class.take(label_indices, axis=1) + MIN_PROBABILITY) @ row_weights
            gradient = scaled_mean.T.flatten()
            gradient[label_indices] -= 1
            per_probability = (row_weights / (mean.T + np.float32(MIN_PROBABILITY))).ravel()
            return -(by_class @ (gradient * per_probability))

        return estimate_gains

    def select_best_blend(self, predictions: list[Floats], labels: Labels) -> int:
        """Return the index of the best of `predictions` by the chosen metric, with ties broken by log loss."""
        by_loss = np.argsort([compute_log_loss(blend, labels) for blend in predictions], kind="stable").tolist()
        if (name := self.metric) in (None, "log_loss"):
            return by_loss[0]
        calibration, sign = self.fit_decision_rule(predictions[by_loss[0]], labels), self.metrics[name].sign
        return min(by_loss, key=lambda index: sign * self.compute_score(name, predictions[index], labels, calibration))

    def fit_inverse_temperature(self, mean: Floats, labels: Labels) -> float:
        return class_scores.fit_inverse_temperature(mean, labels)

    def apply_temperature_scaling(self, mean: Any, inverse_temperature: float) -> Any:
        return class_scores.apply_temperature_scaling(mean, inverse_temperature)

    def fit_decision_rule(self, predictions: Floats, labels: Labels) -> Calibration:
        return Calibration(decision_weights=tuple(self._fit_decision_weights(predictions, labels)))

    def fit_calibration(self, predictions: Floats, labels: Labels, inverse_temperature: float) -> Calibration:
        return self.fit_decision_rule(predictions, labels).model_copy(
            update={"inverse_temperature": inverse_temperature}
        )

    def check_calibration(self, calibration: Calibration) -> None:
        if len(calibration.decision_weights) != self.class_count:
            raise ValueError("the decision rule does not fit the classes")

    def _fit_decision_weights(self, probabilities: Floats, labels: Labels) -> Doubles:
        """Return the factor on each class's probability that optimises the chosen metric.

        For calibrated probabilities, the best threshold is 0.5 for accuracy and the class fraction for balanced
        accuracy. For F1 it is half the best attainable F1, which a fixed-point iteration finds.
        """

        def make_threshold_weights(threshold: float) -> Doubles:
            return np.where(np.arange(2) == self.positive, (1 - threshold) / threshold, 1.0)

        def evaluate_f1(decision_weights: Doubles) -> float:
            return _compute_f1(self, (probabilities * decision_weights).argmax(axis=1), labels)

        if self.threshold is not None:
            return make_threshold_weights(self.threshold)
        class_fractions = self._compute_class_fractions(labels)
        if self.follows_user_metric and self.user_metric and self.user_metric.input_kind == "answers":
            return fit_decision_weights(partial(self.compute_objective, probabilities, labels), class_fractions)
        if self.metric == "balanced_accuracy":
            return 1 / class_fractions
        if self.metric != "f1":
            return np.ones(self.class_count)
        if self.class_count > 2:
            return max((class_fractions**-exponent for exponent in (0, 0.25, 0.5)), key=evaluate_f1)
        threshold = class_fractions[self.positive]
        for _ in range(2):
            threshold = evaluate_f1(make_threshold_weights(threshold)) / 2 or threshold
        return make_threshold_weights(threshold)

    def _compute_class_fractions(self, labels: Labels) -> Doubles:
        """Return the weighted fraction of each class. A class absent from `labels` counts as half a row."""
        counts = np.bincount(labels.y, labels.row_weights, self.class_count)
        counts[counts == 0] = 0.5
        return counts / counts.sum()

    def decode_predictions(self, predictions: NDArray[np.floating], calibration: Calibration) -> NDArray[Any]:
        return (predictions * np.array(calibration.decision_weights or 1.0)).argmax(axis=1)

    def compute_expected_labels(
        self, predictions: Floats, calibration: Calibration
    ) -> tuple[NDArray[np.integer], Labels]:
        rows, classes = np.nonzero(predictions > MIN_PROBABILITY)
        return rows, Labels(classes, predictions[rows, classes].astype(float))

    def list_plausible_errors(self, predictions: Floats, labels: Labels) -> NDArray[Any]:
        return class_scores.find_runner_up(predictions, predictions.argmax(axis=1))

    def compute_row_losses(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles:
        return -np.log(predictions[np.arange(len(y)), y].clip(MIN_PROBABILITY), dtype=float)

    def compute_residual_terms(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles:
        """Return the observed count of each class, and then its expected count."""
        return np.hstack([np.eye(self.class_count)[y], predictions])

    def estimate_offsets(self, totals: Doubles, prior_weight: float) -> Doubles:
        observed, expected = np.hsplit(totals.clip(0) + prior_weight, 2)
        return np.log(observed / expected)

    def add_offsets(self, predictions: NDArray[np.floating], offsets: Any) -> Any:
        scaled = predictions * np.exp(offsets)
        return scaled / scaled.sum(axis=1, keepdims=True).clip(1e-30)

    def predict_baseline(self, labels: Labels) -> Floats:
        return np.tile(self._compute_class_fractions(labels).astype(np.float32), (len(labels), 1))
