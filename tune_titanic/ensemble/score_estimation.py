"""Estimating an ensemble's scores on new rows, corrected for its selection on the validation rows."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tune_titanic.ensemble.weighting import Candidates, Mixture, Weighting
from tune_titanic.tasks.task import Calibration, Task
from tune_titanic.utils.arrays import Floats, Labels

_MAX_RESAMPLED_CELLS = 300_000
"""Bounds the cost: large tables need few resamples, because their selection bias is small."""
_RESAMPLE_COUNT_RANGE = (2, 24)
_USER_METRIC_RESAMPLES = 3
"""A user's function may be a hundred times slower than a built-in one."""
_INTERVAL_RESAMPLE_COUNT = 40
_Z_SCORE_95 = 1.96
_MAX_PSEUDO_ROWS = 2000


class Score(BaseModel):
    model_config = ConfigDict(extra="forbid")

    expected: float
    low: float
    high: float
    """A 95% interval for `expected`."""
    validation: float
    """The uncorrected score on the rows that selected the ensemble."""


class _Resampler:
    """Draws groups with replacement, and returns the sample count of each row."""

    def __init__(self, groups: NDArray[np.integer]) -> None:
        self._groups, self._rng = np.unique(groups, return_inverse=True)[1], np.random.default_rng(0)

    def __call__(self) -> NDArray[np.integer]:
        group_count = self._groups.max() + 1
        return np.bincount(self._rng.integers(group_count, size=group_count), minlength=group_count)[self._groups]


def _apply_sample_counts(
    predictions: Floats, labels: Labels, sample_counts: NDArray[np.integer | np.bool_]
) -> tuple[Floats, Labels]:
    rows = np.flatnonzero(sample_counts)
    return predictions.take(rows, axis=0), Labels(labels.y[rows], labels.row_weights[rows] * sample_counts[rows])


def _add_pseudo_errors(task: Task, predictions: Floats, labels: Labels, group_count: int) -> tuple[Floats, Labels]:
    """Append misclassified rows that together weigh as much as z² groups, or as 2% of the rows if that is less."""
    sample = np.s_[:: len(labels) // _MAX_PSEUDO_ROWS + 1]
    y = task.list_plausible_errors(predictions[sample], labels[sample])
    weight = _Z_SCORE_95**2 * labels.row_weights.sum() / max(group_count, min(len(labels), 200)) / len(y)
    extended = Labels(np.r_[labels.y, y], np.r_[labels.row_weights, np.full(len(y), weight)])
    return np.concatenate([predictions, predictions[sample]]), extended


def compute_scores_with_intervals(
    task: Task,
    predictions: Floats,
    labels: Labels,
    groups: NDArray[np.integer],
    calibration: Calibration,
    corrections: dict[str, float] | None = None,
) -> dict[str, Score]:
    """Return the scores of `predictions` with 95% bootstrap intervals. `corrections` can only worsen a score.

    A bootstrap cannot see errors that the rows lack. As in Wilson's interval, which this gives for an error rate, the
    worse bound also allows for z² more errors.
    """
    resample, result = _Resampler(groups), {}
    samples = [
        task.compute_scores(*_apply_sample_counts(predictions, labels, resample()), calibration)
        for _ in range(_INTERVAL_RESAMPLE_COUNT)
    ]
    with_errors = task.compute_scores(
        *_add_pseudo_errors(task, predictions, labels, len(np.unique(groups))), calibration
    )
    for name, value in task.compute_scores(predictions, labels, calibration).items():
        metric, margin = task.get_metric(name), _Z_SCORE_95 * float(np.std([sample[name] for sample in samples]))
        expected = value + metric.sign * max(metric.sign * (corrections or {}).get(name, 0), 0)
        shift = max(metric.sign * (with_errors[name] - value), 0) / 2
        bounds = expected + metric.sign * np.array(
            [-np.hypot(margin, min(abs(expected - value), 2 * shift)), shift + np.hypot(margin, shift)]
        )
        low, expected, high = np.clip([bounds.min(), expected, bounds.max()], metric.min_value, metric.max_value)
        result[name] = Score(expected=expected, low=low, high=high, validation=value)
    return result


def apply_score_degradation(
    task: Task, scores: dict[str, Score], before: dict[str, float], after: dict[str, float]
) -> dict[str, Score]:
    """Worsen each of `scores` by the amount, if any, by which `after` is worse than `before`."""
    result = {}
    for name, score in scores.items():
        metric = task.get_metric(name)
        change = metric.sign * max(metric.sign * (after[name] - before[name]), 0)
        result[name] = Score(
            **{key: np.clip(value + change, metric.min_value, metric.max_value) for key, value in score}
        )
    return result


def estimate_scores(
    candidates: Candidates, weighting: Weighting, mixture: Mixture, calibration: Calibration
) -> dict[str, Score]:
    """Estimate the scores of `mixture` on new rows by bootstrapping the selection over groups of rows.

    `weighting` selects an ensemble on each resample. On the out-of-bag rows it scores worse than `mixture`, which was
    selected on them. The mean of that difference is the bias correction.
    """
    task, labels, resample = candidates.task, candidates.labels, _Resampler(candidates.groups)
    blend, covered = mixture.blend_predictions(candidates)
    differences = []
    max_resamples = _USER_METRIC_RESAMPLES if task.user_metric else _RESAMPLE_COUNT_RANGE[1]
    for _ in range(np.clip(_MAX_RESAMPLED_CELLS // blend.size, _RESAMPLE_COUNT_RANGE[0], max_resamples)):
        sample_counts = resample()
        resample_blend, resample_covered = weighting(sample_counts).blend_predictions(candidates)
        in_bag_counts, out_of_bag = sample_counts * resample_covered, resample_covered & covered & (sample_counts == 0)
        if in_bag_counts.any() and out_of_bag.any():
            resample_scores = task.compute_scores(
                *_apply_sample_counts(resample_blend, labels, out_of_bag),
                task.fit_decision_rule(*_apply_sample_counts(resample_blend, labels, in_bag_counts)),
            )
            original_scores = task.compute_scores(*_apply_sample_counts(blend, labels, out_of_bag), calibration)
            differences.append({name: resample_scores[name] - original_scores[name] for name in original_scores})
    corrections = (
        {name: float(np.mean([difference[name] for difference in differences])) for name in differences[0]}
        if differences
        else {}
    )
    return compute_scores_with_intervals(
        task, blend[covered], labels[covered], candidates.groups[covered], calibration, corrections
    )
