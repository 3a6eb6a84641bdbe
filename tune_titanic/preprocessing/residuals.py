"""Fast estimates of a column's predictive value, from the mean residual in each bin."""

import numpy as np

from tune_titanic.preprocessing.target_encoding import Keys, LabeledRows
from tune_titanic.schema.numbers import Numbers
from tune_titanic.utils.arrays import Doubles

_BIN_COUNT = 16
_QUANTILE_ROWS = 1000
_PRIOR_ROWS = 5.0
_BACKFITTING_PASSES = 2
_MIN_GAIN_Z_SCORE = 2.5
"""A gain is positive only if it exceeds the chance level by this many standard deviations."""
_SHORTLIST_FACTOR = 3
_STEP_SIZE = 0.5


def assign_quantile_bins(numbers: Numbers) -> Keys:
    """Return the quantile bin of each of `numbers`. Missing values are in bin 0."""
    sample = np.sort(numbers[:: len(numbers) // _QUANTILE_ROWS + 1])
    sample = sample[~np.isnan(sample)]
    bins = (~np.isnan(numbers)).astype(np.uint8)
    for edge in np.unique(sample[np.arange(1, _BIN_COUNT) * len(sample) // _BIN_COUNT]) if len(sample) else ():
        bins += numbers > edge
    return bins


class Residuals:
    """The residuals of the centred targets of some rows."""

    def __init__(self, labeled_rows: LabeledRows) -> None:
        self._residuals = labeled_rows.compute_centered_targets().T.copy()

    def _compute_bin_means(self, bins: Keys, residuals: Doubles) -> tuple[Doubles, Keys]:
        """Return the means of `residuals`, [targets, bins], shrunk towards zero, and the bin sizes."""
        sizes = np.bincount(bins)
        return np.array([np.bincount(bins, weights) for weights in residuals]) / (sizes + _PRIOR_ROWS), sizes

    def compute_gain(self, bins: Keys) -> float:
        """Return the squared error that the means by `bins` explain, minus an upper bound on that due to chance."""
        means, sizes = self._compute_bin_means(bins, self._residuals)
        chance_gains, variance = sizes / (sizes + _PRIOR_ROWS), np.vdot(self._residuals, self._residuals) / len(bins)
        margin = _MIN_GAIN_Z_SCORE * np.sqrt(2 * chance_gains @ chance_gains / len(means))
        return float((means**2 @ (sizes + _PRIOR_ROWS)).sum() - variance * (chance_gains.sum() + margin))

    def remove_additive_effects(self, columns: list[Keys]) -> None:
        """Subtract the additive effects of `columns` by backfitting, except those whose small bins would fit noise."""
        for bins in [bins for bins in columns if bins.max() < len(bins) / 20] * _BACKFITTING_PASSES:
            self._subtract_bin_means(bins, 1.0)

    def _subtract_bin_means(self, bins: Keys, step_size: float) -> None:
        self._residuals = self._residuals - step_size * self._compute_bin_means(bins, self._residuals)[0].take(
            bins, axis=1
        )

    def select_best_candidates(self, candidates: dict[str, Keys], count: int) -> list[str]:
        """Greedily select up to `count` of `candidates`, each by its gain on the residuals of the previous ones.

        The residuals are restored afterwards.
        """
        original_residuals, selected = self._residuals, list[str]()
        gains = {name: self.compute_gain(bins) for name, bins in candidates.items()}
        shortlist = sorted((name for name in gains if gains[name] > 0), key=lambda name: -gains[name])[
            : _SHORTLIST_FACTOR * count
        ]
        while shortlist and len(selected) < count:
            selected.append(max(shortlist, key=lambda name: self.compute_gain(candidates[name])))
            shortlist.remove(selected[-1])
            self._subtract_bin_means(candidates[selected[-1]], _STEP_SIZE)
        self._residuals = original_residuals
        return selected
