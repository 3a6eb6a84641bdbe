"""Each trial's marginal contribution to the ensemble, which is the sampler's objective."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tune_titanic.ensemble.predictions import StoredPredictions
from tune_titanic.ensemble.weighting import Candidates, GreedySelection
from tune_titanic.storage.records import TrialRecord
from tune_titanic.utils.arrays import Doubles, Floats

_MAX_SAMPLE_CELLS = 30_000
_PROBE_WEIGHT = 0.15
_COST_FLOOR_FRACTION = 0.02
"""This fraction of the total training time is added to every trial's cost, so that very short trials cost the same."""


class EnsembleContribution(NamedTuple):
    gain: float
    """The relative loss reduction from adding the trial to the other members, per unit of cost. It may be negative."""
    weight: float
    """The trial's weight in the ensemble."""


def compute_contributions(candidates: Candidates, seconds: Doubles) -> list[EnsembleContribution]:
    """Return one contribution per candidate. A near duplicate of a member has no gain, whatever its own loss."""
    task, labels = candidates.task, candidates.labels
    selection = GreedySelection(candidates)(np.ones(len(labels), int))
    costs = np.sqrt(seconds + _COST_FLOOR_FRACTION * seconds.sum() + 1e-9)
    mean = np.tensordot(selection.weights, candidates.predictions, 1)

    def compute_loss(predictions: Doubles) -> float:
        scaled = task.apply_temperature_scaling(predictions.astype(np.float32), selection.inverse_temperature)
        return task.compute_loss(scaled, labels) + 1e-12

    ensemble_loss, contributions = compute_loss(mean), []
    for predictions, weight, cost in zip(candidates.predictions, selection.weights, costs, strict=True):
        others = (mean - weight * predictions) / (1 - weight) if 0 < weight < 1 else mean
        gain = (
            1.0
            if weight == 1
            else 1
            - compute_loss(others + _PROBE_WEIGHT * (predictions - others))
            / (compute_loss(others) if weight else ensemble_loss)
        )
        contributions.append(EnsembleContribution(float(gain / cost if gain > 0 else gain * cost), float(weight)))
    return contributions


class ContributionEstimator:
    """Estimates the contributions of completed trials, by trial number, on a sample of the validation rows."""

    def __init__(self, stored: StoredPredictions, *, uses_training_time: bool) -> None:
        """If `uses_training_time` is False, the gains depend on the predictions alone and are reproducible."""
        self._predictions, self._uses_training_time = stored, uses_training_time
        self._cache: dict[int, Floats] = {}
        stride = math.ceil(len(stored.rows) * stored.dataset.task.width / _MAX_SAMPLE_CELLS)
        self._sample_indices = np.random.default_rng(0).permutation(len(stored.rows))[::stride]

    def __call__(self, completed_records: Sequence[TrialRecord]) -> dict[int, EnsembleContribution]:
        stored, rows = self._predictions, self._predictions.rows[self._sample_indices]
        self._cache = {
            record.number: self._cache[record.number]
            if record.number in self._cache
            else stored.read_predictions(record.number, "validation", len(stored.rows))[self._sample_indices]
            for record in completed_records
        }
        candidates = Candidates(
            replace(stored.dataset.task, user_metric=None),
            np.stack([*self._cache.values()]),
            stored.dataset.labels[rows],
            rows,
        )
        seconds = np.array([record.train_seconds if self._uses_training_time else 1.0 for record in completed_records])
        return dict(zip(self._cache, compute_contributions(candidates, seconds), strict=True))
