"""Metrics and temperature scaling for class probabilities [rows, classes]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.utils.arrays import Doubles, Floats, Labels

MIN_PROBABILITY = 1e-7
_PSEUDO_ERRORS = 1.0


def compute_log_loss(probabilities: Floats, labels: Labels) -> float:
    label_probabilities = probabilities[np.arange(len(labels)), labels.y]
    return -labels.compute_weighted_mean(np.log(np.maximum(label_probabilities, MIN_PROBABILITY)))


def compute_confusion_matrix(predicted_classes: NDArray[np.integer], labels: Labels, class_count: int) -> Doubles:
    """Return the weighted confusion matrix [true class, predicted class]."""
    cells = np.bincount(labels.y * class_count + predicted_classes, labels.row_weights, class_count**2)
    return cells.reshape(class_count, class_count).astype(float)


def _sum_weights_by_score(scores: Floats, positive: NDArray[np.bool_], row_weights: Doubles) -> list[NDArray[Any]]:
    """Return the total weights of the positive and of the negative rows per distinct score, in descending order."""
    score_ranks = np.unique(-scores, return_inverse=True)[1]
    return [np.bincount(score_ranks, row_weights * mask) for mask in (positive, ~positive)]


def compute_auc(scores: Floats, positive: NDArray[np.bool_], row_weights: Doubles) -> float:
    positive_weights, negative_weights = _sum_weights_by_score(scores, positive, row_weights)
    pair_weight = positive_weights.sum() * negative_weights.sum()
    return (
        float((positive_weights.cumsum() - positive_weights / 2) @ negative_weights / pair_weight)
        if pair_weight
        else 0.5
    )


def compute_average_precision(scores: Floats, positive: NDArray[np.bool_], row_weights: Doubles) -> float:
    positive_weights, negative_weights = _sum_weights_by_score(scores, positive, row_weights)
    return (
        float(
            positive_weights
            @ (positive_weights.cumsum() / (positive_weights + negative_weights).cumsum())
            / positive_weights.sum()
        )
        if positive_weights.any()
        else 0.0
    )


def apply_temperature_scaling(probabilities: Any, inverse_temperature: float) -> Any:
    """Return `probabilities` with their logits multiplied by `inverse_temperature`, in NumPy or torch."""
    if inverse_temperature == 1:
        return probabilities
    raised = probabilities.clip(1e-30) ** float(inverse_temperature)
    return raised / raised.sum(-1)[..., None]


def find_runner_up(scores: NDArray[np.floating], y: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return each row's highest-scoring class other than its label."""
    if scores.shape[1] == 2:
        return 1 - y.astype(np.intp)
    return np.where(np.arange(scores.shape[1]) == y[:, None], -np.inf, scores).argmax(axis=1)


def fit_inverse_temperature(probabilities: Floats, labels: Labels) -> float:
    """Return the inverse temperature that minimises log loss, by Newton's method.

    As in Platt scaling, the labels are smoothed by `_PSEUDO_ERRORS` rows in all. So rows without an error bound the
    confidence by their number, and many errors outweigh the smoothing.
    """
    logits, rows = np.log(np.maximum(probabilities, 1e-30)), np.arange(len(labels))
    label_logits, inverse_temperature, regularization = logits[rows, labels.y], 1.0, 2.0 / len(labels)
    margins = label_logits - logits[rows, find_runner_up(logits, labels.y)]
    label_logits = label_logits - margins * _PSEUDO_ERRORS / len(labels)
    logits = np.ascontiguousarray(logits.T)
    for _ in range(12):
        scaled_probabilities = np.exp(inverse_temperature * logits)
        scaled_probabilities /= scaled_probabilities.sum(axis=0)
        mean = (scaled_probabilities * logits).sum(axis=0)
        curvature = labels.compute_weighted_mean((scaled_probabilities * (logits - mean) ** 2).sum(axis=0))
        step = (labels.compute_weighted_mean(mean - label_logits) + regularization * (inverse_temperature - 1)) / (
            curvature + regularization
        )
        inverse_temperature = min(
            max(inverse_temperature - step, 0.6 * inverse_temperature, 0.05), 1.5 * inverse_temperature, 3.0
        )
        if abs(step) < 0.01:
            break
    return inverse_temperature
