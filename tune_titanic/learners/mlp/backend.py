"""The interface of the CPU and torch training back ends, and their shared constants."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.spec import Architecture, Hyperparameters
from tune_titanic.utils.arrays import Floats, Rows

# torch.optim's defaults.
BETA1 = 0.9
RMSPROP_ALPHA = 0.99
EPSILON = 1e-8
ADAGRAD_EPSILON = 1e-10

DROPOUT_OFFSET_COUNT = 2048
"""A row's dropout mask is a slice of `TrainingSetup.dropout_pool` that starts at one of this many offsets."""


@dataclass(frozen=True)
class TrainingSetup:
    """The data, hyperparameters and initial parameters from which a back end trains a trial's nets."""

    net: Architecture
    hyperparameters: Hyperparameters
    parameters: Parameters
    x: Floats
    """The encoded table, [views, rows, columns]."""
    targets: Floats
    """Each row's class index or scaled numeric target. For distillation, soft targets [rows, outputs]."""
    row_weights: Floats
    views: list[int]
    """For each net, the index of the view of `x` that it reads."""
    batch_size: int
    dropout_pool: Floats
    """Dropout factors, 0 or 1 / (1 - dropout). A row's slice covers the units of all hidden layers in order."""


@dataclass(frozen=True)
class StepChunk:
    """Consecutive training steps, sampled in advance so that every back end takes the same steps."""

    rows: Rows
    """[nets, steps * batch]"""
    dropout_offsets: Rows
    """[nets, steps * batch], or [nets, 0] without dropout."""
    learning_rates: NDArray[np.float64]
    """[steps]"""


class Backend(Protocol):
    """Trains all of a trial's nets."""

    def train_steps(self, steps: StepChunk) -> None: ...

    def predict(self, rows: list[Rows]) -> list[Floats]:
        """Return the outputs of each net `i` for the row indices `rows[i]`."""

    def get_parameters(self) -> Parameters: ...

    def set_parameters(self, parameters: Parameters) -> None: ...


def make_dropout_pool(net: Architecture, dropout: float, rng: np.random.Generator) -> Floats:
    """Return shuffled factors for the rate `dropout`, with a mean of exactly 1.

    Reading a slice of them is much faster than drawing random numbers for each row.
    """
    size = DROPOUT_OFFSET_COUNT + sum(net.hidden)
    is_kept = rng.permutation(size) >= round(dropout * size)
    return (is_kept / is_kept.mean()).astype(np.float32)
