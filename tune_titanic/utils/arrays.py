"""Array types, and labels with row weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Rows = NDArray[np.int32]


@dataclass(frozen=True)
class Labels:
    """The true class indices or target values of some rows, with their row weights."""

    y: NDArray[Any]
    row_weights: Doubles

    @classmethod
    def create_unweighted(cls, y: NDArray[Any]) -> "Labels":
        return cls(y, np.ones(len(y)))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Labels":
        return Labels(self.y[rows], self.row_weights[rows])

    def compute_weighted_mean(self, values: NDArray[Any]) -> float:
        return float((values * self.row_weights).sum() / self.row_weights.sum())
