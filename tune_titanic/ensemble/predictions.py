"""The completed trials' stored validation predictions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.weighting import Candidates
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.utils.arrays import Floats
from tune_titanic.utils.files import translate_corruption_errors

_MAX_FULL_PRECISION_BYTES = 50_000_000
_LOSS_TOLERANCE = 1e-4


class StoredPredictions:
    """Reads trials' validation predictions, and caches those of the latest `load_candidates` call."""

    def __init__(self, run_directory: RunDirectory, dataset: Dataset) -> None:
        self._run_directory, self.dataset = run_directory, dataset
        self.rows = dataset.plan.get_predictable_rows()
        self._labels = dataset.labels[self.rows]
        self._cache: dict[int, Floats] = {}

    def load_candidates(self, records: Sequence[TrialRecord]) -> Candidates:
        """Return the predictions of `records`, aligned with `self.rows`."""
        dataset, plan = self.dataset, self.dataset.plan
        rows = [self.rows if plan.is_shared else plan.get_validation_rows(record.seed) for record in records]
        self._cache = {
            record.number: self._cache[record.number]
            if record.number in self._cache
            else self.read_predictions(record.number, "validation", len(trial_rows))
            for record, trial_rows in zip(records, rows, strict=True)
        }
        if plan.is_shared:
            stacked = np.stack(list(self._cache.values()))
            return Candidates(dataset.task, stacked, self._labels, plan.groups[self.rows])
        scattered = np.zeros((len(records), len(self.rows), dataset.task.width), np.float32)
        prediction_mask = np.zeros(scattered.shape[:2], bool)
        for index, (trial_rows, stored) in enumerate(zip(rows, self._cache.values(), strict=True)):
            scattered[index, trial_rows], prediction_mask[index, trial_rows] = stored, True
        return Candidates(dataset.task, scattered, dataset.labels, plan.groups, prediction_mask)

    def read_base_predictions(self, record: TrialRecord) -> list[Floats]:
        return [self.read_predictions(number, "validation", len(self.rows)) for number in record.bases]

    def read_predictions(self, number: int, name: str, row_count: int) -> Floats:
        with translate_corruption_errors(self._run_directory.trials.get_path(number)):
            stored = self._run_directory.read_predictions(number, name)
            if stored.shape != (row_count, self.dataset.task.width):
                raise ValueError(
                    f"its predictions have shape {stored.shape}, expected {row_count, self.dataset.task.width}"
                )
        return stored.astype(np.float32, copy=False)

    def reduce_precision(self, number: int, validation: Floats) -> NDArray[np.floating]:
        """Return `validation` as float16 if the run's predictions have grown large and rounding preserves the loss."""
        if number * validation.nbytes < _MAX_FULL_PRECISION_BYTES or len(validation) != len(self.rows):
            return validation
        with np.errstate(over="ignore"):
            half_precision = validation.astype(np.float16)
        exact_loss, rounded_loss = (
            self.dataset.task.compute_loss(predictions.astype(np.float32), self._labels)
            for predictions in (validation, half_precision)
        )
        return (
            half_precision
            if np.isfinite(half_precision).all() and abs(rounded_loss - exact_loss) <= _LOSS_TOLERANCE * exact_loss
            else validation
        )
