"""A shrunken effect for each known id, which is added to the ensemble's prediction on the link's scale.

For regression, the effect is the ridge estimate of the id's mean residual. For classification, it is the log of
the observed over the expected count of each class, under a gamma prior. Several id columns are fitted by backfitting.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tune_titanic.preprocessing.ids import IdHashes
from tune_titanic.schema.groups import intersect_groups
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Doubles, Floats, Labels, Rows

_PRIOR_WEIGHTS = (0.03, 0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 16.0, 40.0, 100.0)
_BACKFITTING_ROUNDS = 3
_MIN_GAIN_Z_SCORE = 2.0


class IdEffectTable(BaseModel):
    """The effects of one id column. The arrays are little-endian, in hexadecimal: uint32 hashes and float32 effects."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    column: int = Field(ge=0)
    """The index among the encoder's `repeating_ids`."""
    hashes: str
    effects: str

    @cached_property
    def arrays(self) -> tuple[NDArray[np.uint32], Floats]:
        """The hashes, and [hashes + 1, width] effects whose last row, for unknown ids, is zero."""
        hashes = np.frombuffer(bytes.fromhex(self.hashes), "<u4")
        effects = np.frombuffer(bytes.fromhex(self.effects), "<f4").reshape(len(hashes), -1)
        return hashes, np.pad(effects, ((0, 1), (0, 0)))

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        if not np.isfinite(self.arrays[1]).all():
            raise ValueError("`effects` contains a non-finite value")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdEffectTable) and self.model_dump() == other.model_dump()

    def find_rows(self, id_hashes: IdHashes) -> NDArray[np.intp]:
        hashes, query_hashes = self.arrays[0], id_hashes[self.column]
        indices = np.searchsorted(hashes, query_hashes)
        return np.where(hashes.take(indices, mode="clip") == query_hashes, indices, len(hashes))


class IdEffects(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    tables: list[IdEffectTable] = Field(min_length=1)
    interval_scale: float = Field(1.0, gt=0)
    """The factor on the interval's width for a row whose ids are all known."""

    def compute_offsets(self, id_hashes: IdHashes) -> Floats:
        return np.sum([table.arrays[1][table.find_rows(id_hashes)] for table in self.tables], axis=0)

    def apply_effects(self, task: Task, predictions: Doubles, id_hashes: IdHashes) -> Doubles:
        """Add the effects to `predictions`. For regression, append a fourth column that scales the intervals."""
        shifted = task.add_offsets(predictions, self.compute_offsets(id_hashes))
        if task.name == "classification":
            return shifted
        known = np.all([table.find_rows(id_hashes) < len(table.arrays[0]) for table in self.tables], axis=0)
        return np.column_stack([shifted, np.where(known, self.interval_scale, 1.0)])


@dataclass(frozen=True)
class _IdIndex:
    """One id column, with each row's id and its set of duplicate rows as integer codes."""

    hashes: NDArray[np.uint32]
    codes: Rows
    duplicates: Rows
    is_repeated: NDArray[np.bool_]
    """For each id, whether two or more distinct training rows have it."""
    other_row_counts: Doubles
    """For each row, the number of other distinct training rows with its id."""


class IdEffectModel:
    """Validates id effects by leaving out one row at a time, and fits them."""

    def __init__(
        self, task: Task, labels: Labels, id_hashes: IdHashes, duplicates: Rows, training_row_count: int
    ) -> None:
        """Rows from `training_row_count` on come from a validation file: they are scored, and not learned from."""
        self._task, self._labels = task, labels
        is_training = np.arange(len(labels)) < training_row_count
        self._weights = labels.row_weights * is_training
        self._indexes = []
        for hashes in id_hashes:
            codes, unique = pd.factorize(hashes, sort=True)
            duplicate_codes = intersect_groups(codes, duplicates)
            first_rows = np.unique(duplicate_codes, return_index=True)[1]
            counts = np.bincount(codes[first_rows], is_training[first_rows], len(unique)) * (unique != 0)
            self._indexes.append(_IdIndex(unique, codes, duplicate_codes, counts > 1, counts[codes] - is_training))

    @property
    def has_known_id(self) -> NDArray[np.bool_]:
        """For each row, whether another training row has one of its ids."""
        return np.any([index.other_row_counts > 0 for index in self._indexes], axis=0)

    def validate_effects(self, predictions: Floats, rows: Rows) -> tuple[dict[int, float], Floats]:
        """Return the prior weight of each id column that improves `rows`, and their leave-one-out predictions.

        `predictions` are for all rows, and out of fold for `rows`.
        """
        task, labels, priors = self._task, self._labels[rows], dict[int, float]()
        offsets: dict[int, Any] = dict.fromkeys(range(len(self._indexes)), 0.0)
        for _ in range(min(len(self._indexes), 2)):
            for column, index in enumerate(self._indexes):
                base = task.add_offsets(predictions, sum(offsets.values()) - offsets[column])
                totals = task.compute_residual_terms(base, self._labels.y) * self._weights[:, None]
                others = _sum_by_key(index.codes, totals)[index.codes]
                others -= _sum_by_key(index.duplicates, totals)[index.duplicates]
                others *= index.other_row_counts[:, None] > 1  # A served id needs two rows as well.
                prior, gain = self._choose_prior(base[rows], others[rows], labels)
                priors.pop(column, None)
                offsets[column] = 0.0
                if gain > _MIN_GAIN_Z_SCORE:
                    priors[column], offsets[column] = prior, task.estimate_offsets(others, prior)
        return priors, task.add_offsets(predictions, sum(offsets.values()))[rows].astype(np.float32)

    def _choose_prior(self, base: Floats, totals: Doubles, labels: Labels) -> tuple[float, float]:
        """Return the best prior weight, and the z-score of its gain over `base`."""
        task, stride = self._task, totals.size // 400_000 + 1
        base, totals, labels = base[::stride], totals[::stride], labels[::stride]
        base_losses = task.compute_row_losses(base, labels.y)

        def compute_gains(prior: float) -> Doubles:
            shifted = task.add_offsets(base, task.estimate_offsets(totals, prior))
            return (base_losses - task.compute_row_losses(shifted, labels.y)) * labels.row_weights

        best = max(_PRIOR_WEIGHTS, key=lambda prior: compute_gains(prior).sum())
        gains = compute_gains(best)
        return best, float(gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-30))

    def fit(self, predictions: Floats, priors: dict[int, float]) -> list[IdEffectTable]:
        """Fit the effects to the residuals of `predictions`, which the served ensemble made for all rows.

        Out-of-fold residuals would count an id twice where the served models recognise it by its other columns.
        """
        task, effects = self._task, dict[int, Doubles]()
        for _ in range(_BACKFITTING_ROUNDS if len(priors) > 1 else 1):
            for column, prior in priors.items():
                others = sum(effects[other][self._indexes[other].codes] for other in effects if other != column)
                totals = task.compute_residual_terms(task.add_offsets(predictions, others), self._labels.y)
                index = self._indexes[column]
                by_id = _sum_by_key(index.codes, totals * self._weights[:, None])
                effects[column] = task.estimate_offsets(by_id, prior) * index.is_repeated[:, None]
        return [
            IdEffectTable(
                column=column,
                hashes=self._indexes[column].hashes[self._indexes[column].is_repeated].astype("<u4").tobytes().hex(),
                effects=values[self._indexes[column].is_repeated].astype("<f4").tobytes().hex(),
            )
            for column, values in effects.items()
        ]


def _sum_by_key(keys: Rows, values: Doubles) -> Doubles:
    return np.stack([np.bincount(keys, column) for column in values.T], axis=1)
