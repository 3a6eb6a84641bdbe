"""Scoring a trial while it trains, whatever its learner."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import CurvePoint, DivergedError, Model, TrainingResult, TrialSpec
from tune_titanic.tasks.links import Link, NumericLink, OutputCorrection
from tune_titanic.utils.arrays import Floats

_TRAINING_SAMPLE_SIZE = 1024


class Outputs(NamedTuple):
    validation: Floats
    training: Floats
    """The outputs for a sample of the training rows."""
    temporal_check: Floats | None

    def apply_link(self, link: Callable[[Floats], Floats]) -> "Outputs":
        return Outputs(
            link(self.validation),
            link(self.training),
            None if self.temporal_check is None else link(self.temporal_check),
        )


class TrialScorer:
    """`splits` has one entry per replica, and `rows` has the row indices that each replica must predict."""

    def __init__(self, dataset: Dataset, spec: TrialSpec) -> None:
        planned, rng = dataset.plan.get_splits(spec.seed), np.random.default_rng([spec.seed, 2])
        self._dataset, self._spec = dataset, spec
        self._latest: Floats = np.empty(0, np.float32)
        self._is_time_ordered = dataset.plan.is_time_ordered
        self._temporal_check_split = dataset.plan.temporal_check if spec.runs_temporal_check else None
        self._task, self._replicas_per_split = dataset.task, spec.replicas_per_split
        self._kept_replica_count = len(planned) * spec.replicas_per_split
        self.splits = [
            split
            for split in (*planned, *filter(None, [self._temporal_check_split]))
            for _ in range(self._replicas_per_split)
        ]
        size = max(1, _TRAINING_SAMPLE_SIZE // len(self.splits))
        samples = [rng.choice(split.training, min(size, len(split.training)), replace=False) for split in self.splits]
        self.rows = [np.concatenate([split.validation, rows]) for split, rows in zip(self.splits, samples, strict=True)]
        validation_rows = np.concatenate([split.validation for split in planned])
        self._validation_order = np.argsort(validation_rows)
        self.labels = dataset.labels[validation_rows[self._validation_order]]
        self._training_labels = dataset.labels[np.concatenate(samples)]

    def restrict_splits(self, split_count: int) -> "TrialScorer":
        """Return a scorer of the first `split_count` splits alone, for a trial with one replica of each."""
        plan = replace(self._dataset.plan, fixed=self.splits[:split_count], holdout_fraction=None, temporal_check=None)
        restricted = TrialScorer(replace(self._dataset, plan=plan), self._spec)
        samples = [rows[len(split.validation) :] for rows, split in zip(self.rows, plan.fixed, strict=False)]
        restricted.rows = self.rows[:split_count]
        restricted._training_labels = self._dataset.labels[np.concatenate(samples)]
        return restricted

    def score_latest_predictions(self) -> dict[str, float]:
        """Return a user's metric at the last checkpoint, by which trials are then pruned."""
        return self._task.score_objective(self._latest, self.labels) if self._task.user_metric else {}

    def gather_outputs(self, by_replica: list[Floats]) -> Outputs:
        """Combine each replica's outputs for its `rows`, averaging the replicas of a split."""
        pairs, replica_count = list(zip(by_replica, self.splits, strict=True)), self._replicas_per_split
        held_out = [outputs[: len(split.validation)] for outputs, split in pairs]
        means = [
            sum(held_out[start + 1 : start + replica_count], held_out[start]) / np.float32(replica_count)
            for start in range(0, len(held_out), replica_count)
        ]
        temporal_check = means.pop() if self._temporal_check_split else None
        training = np.concatenate([outputs[len(split.validation) :] for outputs, split in pairs])
        validation = np.concatenate(means).take(self._validation_order, axis=0)
        if not np.isfinite(validation.sum() + training.sum()):
            raise DivergedError
        return Outputs(validation, training, temporal_check)

    def score_predictions(self, epoch: float, predictions: Outputs) -> tuple[CurvePoint, dict[str, float]]:
        """Return a point of the learning curve, and the scores for the trial table."""
        self._latest = predictions.validation
        subsets = ((predictions.training, self._training_labels), (predictions.validation, self.labels))
        training, validation = (self._task.compute_trial_scores(*subset) for subset in subsets)
        train_loss, loss = (self._task.compute_loss(*subset) for subset in subsets)
        point = CurvePoint(epoch, train_loss, training["error"], loss, validation["error"])
        return point, validation | {f"train_{name}": value for name, value in training.items()}

    def fit_correction(self, outputs: Outputs, link: Link) -> OutputCorrection:
        """Fit the calibration on validation rows, or on training rows for a regression in time order.

        There, the bias in a validation window does not apply to the final models, which train on that window.
        """
        if self._is_time_ordered and isinstance(link, NumericLink):
            if not link.rate:  # A plain fit has less bias than the sampling error of these few rows.
                return OutputCorrection(1.0, np.zeros(2, np.float32))
            return self._task.fit_correction(outputs.training, link, self._training_labels)
        return self._task.fit_correction(outputs.validation, link, self.labels)

    def compute_corrected_loss(self, outputs: Outputs, link: Link) -> float:
        factor, offsets = self.fit_correction(outputs, link)
        self._latest = link.to_predictions(self._task.apply_temperature_scaling(outputs.validation + offsets, factor))
        return self._task.compute_loss(self._latest, self.labels)

    def build_result(self, model: Model, predictions: Outputs, epoch: float) -> TrainingResult:
        """Return the result of `model` at `epoch`, without the replicas of the temporal check."""
        point, scores = self.score_predictions(0, predictions)
        scores |= self._task.score_objective(predictions.validation, self.labels)
        kept = model.select_replicas(np.arange(self._kept_replica_count)) if self._temporal_check_split else model
        return TrainingResult(
            kept, predictions.validation, predictions.temporal_check, point.loss, scores | {"kept_epoch": epoch}
        )
