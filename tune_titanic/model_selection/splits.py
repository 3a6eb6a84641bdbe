"""Split plans: the training and validation rows of each model of a trial, and which models are served."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_titanic.utils.arrays import Rows

SplitPurpose = Literal["fold", "window", "final", "check"]
"""Models of a `fold` are validated and served. In time order, those of a `window` are only validated, and the `final`
ones train on every row and are only served. A `check` predicts the last rows of a table that looks time-ordered, and
does not affect model selection.
"""
SERVED_PURPOSES = ("fold", "final")
UNUSED_RANK = 2**30


class Split(NamedTuple):
    training: Rows
    validation: Rows
    purpose: SplitPurpose = "fold"
    view: int = 0
    """The index of the encoded table that this split reads, on the first axis of `Dataset.x`."""
    ranks: Rows | None = None
    """The importance rank of each encoded column, computed from the training rows only. A generated input that this
    split did not select has `UNUSED_RANK`. None gives every column the first rank.
    """

    @classmethod
    def from_masks(
        cls, training: NDArray[np.bool_], validation: NDArray[np.bool_], purpose: SplitPurpose = "fold"
    ) -> "Split":
        return cls(np.flatnonzero(training).astype(np.int32), np.flatnonzero(validation).astype(np.int32), purpose)

    @property
    def is_served(self) -> bool:
        return self.purpose in SERVED_PURPOSES


@dataclass(frozen=True)
class SplitPlan:
    fixed: list[Split]
    """The splits that all trials use. Their validation sets are disjoint."""
    groups: Rows
    """Each row's group index. Rows of a group are dependent: built-in splits keep them on one side, and they are
    resampled together.
    """
    holdout_fraction: float | None = None
    """If set, `fixed` is empty and every trial samples its own holdout with this fraction of the rows."""
    temporal_check: Split | None = None

    @property
    def is_shared(self) -> bool:
        """Whether all trials predict the same rows."""
        return self.holdout_fraction is None

    @property
    def splits_with_check(self) -> list[Split]:
        return [*self.fixed, *filter(None, [self.temporal_check])]

    def replace_splits(self, splits: list[Split]) -> "SplitPlan":
        """Return a copy in which `splits` replace `splits_with_check`, in the same order."""
        return replace(
            self, fixed=splits[: len(self.fixed)], temporal_check=splits[-1] if self.temporal_check else None
        )

    @property
    def is_time_ordered(self) -> bool:
        return any(split.purpose == "final" for split in self.fixed)

    def get_splits(self, seed: int) -> list[Split]:
        """Return the splits of the trial with this `seed`."""
        if self.holdout_fraction is None:
            return self.fixed
        group_order = np.random.default_rng(seed).permutation(self.groups.max() + 1)
        holdout_mask = select_last_groups(self.groups, self.holdout_fraction, group_order)
        return [Split.from_masks(~holdout_mask, holdout_mask)]

    def get_validation_rows(self, seed: int) -> Rows:
        """Return the sorted indices of the rows that the trial with this `seed` validates on."""
        return np.sort(np.concatenate([split.validation for split in self.get_splits(seed)]))

    def get_predictable_rows(self) -> Rows:
        """Return the indices of the rows that any trial can validate on."""
        return self.get_validation_rows(0) if self.is_shared else np.arange(len(self.groups), dtype=np.int32)

    def get_fold_indices(self) -> Rows:
        """Return, for each row, the index of the fixed split that validates on it, or -1."""
        folds = np.full(len(self.groups), -1, np.int32)
        for fold, split in enumerate(self.fixed):
            folds[split.validation] = fold
        return folds


def select_last_groups(groups: Rows, fraction: float, order: NDArray[np.integer] | None = None) -> NDArray[np.bool_]:
    """Return a row mask of the last `groups` that together hold at least `fraction` of the rows.

    `order` is a permutation of the group indices; the default is ascending.
    """
    sizes = np.bincount(groups)
    order = np.arange(len(sizes)) if order is None else order
    reversed_groups = order[1:][::-1]  # the first group always trains
    group_count = np.searchsorted(sizes[reversed_groups].cumsum(), max(1, round(fraction * len(groups)))) + 1
    return np.isin(groups, reversed_groups[:group_count])
