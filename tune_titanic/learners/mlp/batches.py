"""Sampling of each training step's row indices, dropout offsets and learning rate."""

import math

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.mlp.backend import StepChunk
from tune_titanic.learners.mlp.kernel import entry
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.utils.arrays import Rows

MIN_LEARNING_RATE = 1e-6
"""The "decayed" schedule ends when its learning rate falls below this value."""
_WARMUP_FRACTION = 0.1


class BatchSampler:
    """Samples a trial's steps in order. They depend only on the seed, not on the chunk sizes.

    Each net reads an infinite stream of permutations of its training rows, split into full batches, so that all nets
    take the same number of steps. An epoch is one pass through the largest training set.
    """

    def __init__(self, hyperparameters: Hyperparameters, train_rows: list[Rows], rng: np.random.Generator) -> None:
        row_count = max(map(len, train_rows))
        self.batch_size = min(hyperparameters.batch_size, row_count)
        self.steps_per_epoch = math.ceil(row_count / self.batch_size)
        self.step_count = max(1, round(_compute_planned_epochs(hyperparameters) * self.steps_per_epoch))
        self.completed_step_count = 0
        self._hyperparameters = hyperparameters
        self._row_permutations = [rows.astype(np.int32) for rows in train_rows]
        self._seeds = rng.integers(2**63, size=(len(train_rows), 1), dtype=np.uint64)

    def sample_steps(self, step_count: int) -> StepChunk:
        net_count, row_count = len(self._row_permutations), step_count * self.batch_size
        rows = np.empty((net_count, row_count), np.int32)
        dropout_offsets = np.empty((net_count, row_count if self._hyperparameters.dropout else 0), np.int32)
        drawn_row_count = self.completed_step_count * self.batch_size
        for index, permutation in enumerate(self._row_permutations):
            entry.draw_batch_indices(
                permutation,
                drawn_row_count,
                self._hyperparameters.replacement,
                self._seeds[index],
                rows[index],
                dropout_offsets[index],
            )
        learning_rates = self._compute_learning_rates(self.completed_step_count, self.completed_step_count + step_count)
        self.completed_step_count += step_count
        return StepChunk(rows, dropout_offsets, learning_rates)

    def _compute_learning_rates(self, start: int, stop: int) -> NDArray[np.float64]:
        hyperparameters, steps_per_epoch = self._hyperparameters, self.steps_per_epoch
        if hyperparameters.schedule == "decayed":
            epoch_rates = hyperparameters.learning_rate * hyperparameters.decay ** np.arange(
                start // steps_per_epoch, stop // steps_per_epoch + 1
            )
            return epoch_rates.repeat(steps_per_epoch)[start % steps_per_epoch :][: stop - start]
        if hyperparameters.schedule == "cosine":
            progress = (np.arange(start, stop) + 0.5) / self.step_count
            return (
                hyperparameters.learning_rate
                * np.minimum(progress / _WARMUP_FRACTION, 1)
                * (1 + np.cos(np.pi * progress))
                / 2
            )
        return np.full(stop - start, hyperparameters.learning_rate)


def _compute_planned_epochs(hyperparameters: Hyperparameters) -> float:
    if hyperparameters.schedule != "decayed":
        return hyperparameters.epochs
    if hyperparameters.learning_rate < MIN_LEARNING_RATE:
        return min(hyperparameters.epochs, 1)
    if hyperparameters.decay == 1:
        return hyperparameters.epochs
    return min(
        hyperparameters.epochs,
        math.floor(math.log(MIN_LEARNING_RATE / hyperparameters.learning_rate, hyperparameters.decay)) + 1,
    )
