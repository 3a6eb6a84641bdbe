"""The two ensemble methods, greedy selection and log-odds weighting, over trials' validation predictions."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Doubles, Floats, Labels

_ROUND_COUNT = 30
_FINALIST_COUNT, _METRIC_FINALISTS = 3, 8
_TEMPERATURE_FIT_ROUNDS = (3, 8, 16, _ROUND_COUNT)


@dataclass(frozen=True)
class Candidates:
    """The validation predictions of the trials that an ensemble is selected from."""

    task: Task
    predictions: Floats
    """[trials, rows, width]"""
    labels: Labels
    groups: NDArray[np.integer]
    prediction_mask: NDArray[np.bool_] | None = None
    """[trials, rows]: whether a trial has a prediction for a row. None if all trials predict all rows."""

    def select_rows(self, rows: NDArray[np.integer]) -> "Candidates":
        prediction_mask = None if self.prediction_mask is None else self.prediction_mask[:, rows]
        return Candidates(self.task, self.predictions[:, rows], self.labels[rows], self.groups[rows], prediction_mask)

    def select_trials(self, trials: NDArray[np.bool_]) -> "Candidates":
        prediction_mask = None if self.prediction_mask is None else self.prediction_mask[trials]
        return Candidates(self.task, self.predictions[trials], self.labels, self.groups, prediction_mask)


@dataclass(frozen=True)
class Mixture:
    """The candidates' ensemble weights, and the inverse temperature that is applied to their weighted mean."""

    weights: Doubles
    inverse_temperature: float = 1.0

    def blend_predictions(self, candidates: Candidates) -> tuple[Floats, NDArray[np.bool_]]:
        """Return each row's weighted mean over the members that predict it, and the mask of rows that have any."""
        member_weights = self.weights.astype(np.float32)
        mean: Floats = np.tensordot(member_weights, candidates.predictions, 1)
        total_weight = (
            np.full(len(mean), member_weights.sum())
            if candidates.prediction_mask is None
            else member_weights @ candidates.prediction_mask
        )
        return candidates.task.apply_temperature_scaling(
            mean / total_weight.clip(1e-30)[:, None], self.inverse_temperature
        ), total_weight > 0


class Weighting(Protocol):
    def __call__(self, sample_counts: NDArray[np.integer]) -> Mixture:
        """Return the mixture that is selected when each row is repeated `sample_counts` times."""


def is_within_cutoff(errors: NDArray[np.floating], cutoff: float | None) -> NDArray[np.bool_]:
    return errors <= (np.inf if cutoff is None else cutoff * (1 + 1e-12))


def compute_log_odds_weights(errors: NDArray[np.floating], row_count: float, class_count: int) -> Doubles:
    """Return normalised ln sqrt((1 - e) / e * (classes - 1)): AdaBoost's weight, or SAMME's for over two classes.

    `errors` are clipped to at least half a row. If no trial beats chance, the weights are uniform.
    """
    errors = errors.clip(0.5 / row_count, 1 - 0.5 / row_count).astype(float)
    weights = np.maximum(0.5 * np.log((1 - errors) / errors * (class_count - 1)), 0)
    return weights / weights.sum() if weights.any() else np.full(len(errors), 1 / len(errors))


class LogOddsWeighting:
    """Weights the trials under the cutoff or, without a cutoff, those within a standard error of the best."""

    def __init__(self, candidates: Candidates, cutoff: float | None, max_members: int | None = None) -> None:
        self._cutoff, self._max_members, self._class_count = cutoff, max_members, candidates.task.width
        is_misclassified, prediction_mask = (
            candidates.predictions.argmax(axis=2) != candidates.labels.y,
            candidates.prediction_mask,
        )
        self._prediction_mask = (
            np.ones((1, is_misclassified.shape[1])) if prediction_mask is None else prediction_mask.astype(float)
        )
        self._misclassified, self._row_weights = is_misclassified * self._prediction_mask, candidates.labels.row_weights

    def __call__(self, sample_counts: NDArray[np.integer]) -> Mixture:
        counts = sample_counts * self._row_weights
        sizes = np.maximum(self._prediction_mask @ counts, 1e-30)
        errors = (self._misclassified @ counts) / sizes
        best, row_count = errors.min(), max(float(sizes.mean()), 1)
        cutoff = best + np.sqrt(best * (1 - best) / row_count) if self._cutoff is None else max(self._cutoff, best)
        members = np.argsort(errors, kind="stable")[: is_within_cutoff(errors, cutoff).sum()][: self._max_members]
        member_weights = np.zeros(len(errors))
        member_weights[members] = compute_log_odds_weights(errors[members], row_count, self._class_count)
        return Mixture(member_weights)


class _UserMetricEvaluator:
    """Applies a user's metric to greedy selection with only a few hundred calls, since each may be slow."""

    def __init__(self, task: Task, candidates: Floats, labels: Labels) -> None:
        self._task, self._labels = task, labels
        self._decision_rule = task.fit_decision_rule(
            candidates[np.argmin([task.compute_loss(predictions, labels) for predictions in candidates])], labels
        )
        self._ranking = np.argsort(
            [task.compute_objective(predictions, labels, self._decision_rule) for predictions in candidates]
        )

    def extend_finalists(self, finalists: NDArray[np.intp], allowed: NDArray[np.intp], size: int) -> NDArray[np.intp]:
        """Add the candidate that is best by the metric alone, and in turn one of the next best."""
        ranking = self._ranking[np.isin(self._ranking, allowed)][:_METRIC_FINALISTS]
        return np.array(list(dict.fromkeys([*finalists, ranking[0], ranking[size % len(ranking)]])))

    def choose_blend(self, blends: list[Floats], size: int) -> int:
        task, labels = self._task, self._labels
        keys = [
            (task.compute_objective(blend, labels, self._decision_rule), task.compute_loss(blend, labels))
            for blend in blends
        ]
        best = keys.index(min(keys))
        if size == _TEMPERATURE_FIT_ROUNDS[1]:
            self._decision_rule = task.fit_decision_rule(blends[best], labels)
        return best


class GreedySelection:
    """Ensemble selection: each round adds, with replacement, the trial that improves the blend most.

    The mean of calibrated classifiers is underconfident, so trials are evaluated in the temperature-scaled blend. A
    smooth gain estimate shortlists a few finalists, and the metric selects among them; on its own, a step function like
    accuracy would overfit.
    """

    def __init__(self, candidates: Candidates, max_members: int | None = None) -> None:
        # NumPy sums faster with the rows on the last axis.
        self._transposed_predictions = np.ascontiguousarray(candidates.predictions.transpose(0, 2, 1))
        self._task, self._labels = candidates.task, candidates.labels
        self._max_members = max_members or len(self._transposed_predictions)

    def __call__(self, sample_counts: NDArray[np.integer]) -> Mixture:
        task, rows = self._task, np.flatnonzero(sample_counts)
        candidates = self._transposed_predictions.take(rows, axis=2).transpose(0, 2, 1)
        labels = Labels(self._labels.y[rows], (self._labels.row_weights * sample_counts)[rows])
        estimate_gains = task.create_gain_estimator(candidates, labels)
        counts, total, inverse_temperature = np.zeros(len(candidates)), np.zeros_like(candidates[0]), 1.0
        gains = estimate_gains(counts, total, total)
        metric_evaluator = _UserMetricEvaluator(task, candidates, labels) if task.follows_user_metric else None
        for size in range(1, _ROUND_COUNT + 1):
            allowed = np.flatnonzero(counts if np.count_nonzero(counts) == self._max_members else counts + 1)
            if (
                size == _ROUND_COUNT
                and (complete := task.find_complete_candidates(candidates))[allowed].any()
                and not counts @ complete
            ):
                allowed = allowed[complete[allowed]]
            finalists = allowed[np.argsort(-gains[allowed], kind="stable")[:_FINALIST_COUNT]]
            if metric_evaluator:
                finalists = metric_evaluator.extend_finalists(finalists, allowed, size)
            blends = [
                task.apply_temperature_scaling((total + candidates[finalist]) / size, inverse_temperature)
                for finalist in finalists
            ]
            best = (
                metric_evaluator.choose_blend(blends, size)
                if metric_evaluator
                else task.select_best_blend(blends, labels)
            )
            counts[finalists[best]] += 1
            total += candidates[finalists[best]]
            gains = estimate_gains(counts, total / size, blends[best])
            if size in _TEMPERATURE_FIT_ROUNDS:
                inverse_temperature = task.fit_inverse_temperature(total / size, labels)
        return Mixture(counts / _ROUND_COUNT, inverse_temperature)
