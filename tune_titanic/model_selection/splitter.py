"""Construction of the split plan for a table, the validation options and the time budget."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tune_titanic.model_selection.splits import Split, SplitPlan, select_last_groups
from tune_titanic.schema.options import Validation
from tune_titanic.schema.order import TimeOrder
from tune_titanic.utils.arrays import Rows

_SMALL_TABLE_ROWS = 2_000
_LARGE_TABLE_ROWS = 100_000
_ROWS_PER_CORE_SECOND = 700
"""Above this ratio, five folds would leave time for too few trials, so a single holdout is used."""
_FOLD_ROWS_PER_CORE_SECOND = 300
"""More folds give each model more training rows. Folds are added while folds * rows / core-seconds is below this."""
_DEFAULT_CORE_SECONDS = 120
_MAX_HOLDOUT_ROWS = 40_000
_WINDOW_COUNTS = (2, 4)
_WINDOWED_FRACTION = 0.4
_ORDER_CHECK_FRACTION = 0.2


@dataclass(frozen=True)
class Splitter:
    """Builds split plans. Each method returns the plan and a description of its validation rows."""

    strata: NDArray[np.integer]
    groups: Rows
    validation: Validation
    core_seconds: float
    seed: int

    @property
    def _is_large(self) -> bool:
        return len(self.groups) > max(
            _SMALL_TABLE_ROWS, min(_LARGE_TABLE_ROWS, _ROWS_PER_CORE_SECOND * self.core_seconds)
        )

    def create_shuffled_plan(self, suspected_order: TimeOrder | None) -> tuple[SplitPlan, str]:
        """Return folds or a holdout. With `suspected_order`, the plan also has a temporal check on the last rows."""
        groups, validation, row_count = self.groups, self.validation, len(self.groups)
        if validation.split != "folds":
            holdout_mask = select_last_groups(groups, validation.share)
            if validation.split == "last":
                description = f"the last {holdout_mask.sum():,} rows"
                return SplitPlan([Split.from_masks(~holdout_mask, holdout_mask)], groups), description
            description = f"{holdout_mask.sum():,} rows sampled separately for each trial"
            return SplitPlan([], groups, validation.share), description
        if validation.folds is None and self._is_large:
            holdout_mask = select_stratified_holdout(
                self.strata, groups, min(0.15, _MAX_HOLDOUT_ROWS / row_count), self.seed
            )
            splits, description = (
                [Split.from_masks(~holdout_mask, holdout_mask)],
                f"a holdout of {holdout_mask.sum():,} rows",
            )
        else:
            core_seconds = self.core_seconds if np.isfinite(self.core_seconds) else _DEFAULT_CORE_SECONDS
            default_fold_count = int(np.clip(_FOLD_ROWS_PER_CORE_SECOND * core_seconds / row_count, 5, 10))
            folds = assign_stratified_folds(self.strata, groups, validation.folds or default_fold_count, self.seed)
            splits = [Split.from_masks(folds != fold, folds == fold) for fold in range(folds.max() + 1)]
            description = f"every row, in {len(splits)} folds"
        if suspected_order is None:
            return SplitPlan(splits, groups), description
        check_mask = select_last_groups(suspected_order.time_steps, _ORDER_CHECK_FRACTION)
        if not np.ptp(self.strata[check_mask]) or not np.ptp(self.strata[~check_mask]):  # Each side needs two classes.
            return SplitPlan(splits, groups), description
        return SplitPlan(splits, groups, temporal_check=Split.from_masks(~check_mask, check_mask, "check")), description

    def create_time_ordered_plan(self, order: TimeOrder) -> tuple[SplitPlan, str]:
        """Return forward windows by `order`, each trained on all earlier rows. No time step spans two windows."""
        window_count = self.validation.folds or _WINDOW_COUNTS[not self._is_large]
        fractions = _WINDOWED_FRACTION * np.arange(1, window_count + 1) / window_count
        starts = sorted(
            {order.time_steps[select_last_groups(order.time_steps, fraction)].min() for fraction in fractions}
        )
        window_indices = np.searchsorted(starts, order.time_steps, "right") - 1
        splits = [
            Split.from_masks(window_indices < index, window_indices == index, "window") for index in range(len(starts))
        ]
        all_rows = np.ones(len(window_indices), bool)
        plan = SplitPlan([*splits, Split.from_masks(all_rows, ~all_rows, "final")], order.assign_blocks())
        return plan, f"the last {np.sum(window_indices >= 0):,} rows by {order.name}, in {len(splits)} forward windows"


def assign_stratified_folds(strata: NDArray[np.integer], groups: Rows, fold_count: int, seed: int) -> Rows:
    """Return each row's fold index.

    `groups` are sorted by mean stratum and size and assigned round-robin, which balances the folds in both.
    """
    sizes = np.bincount(groups)
    mean_label = np.bincount(groups, strata) / sizes
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), -sizes, mean_label))
    folds = np.empty(len(sizes), np.int32)
    folds[order] = np.arange(len(sizes)) % min(fold_count, len(sizes))
    return folds[groups]


def select_stratified_holdout(
    strata: NDArray[np.integer], groups: Rows, fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Return a mask of about `fraction` of the rows that leaves every stratum with training rows."""
    holdout_mask = assign_stratified_folds(strata, groups, max(2, round(1 / fraction)), seed) == 0
    is_untrained_stratum = np.bincount(strata[~holdout_mask], minlength=strata.max() + 1) == 0
    reduced_mask = holdout_mask & ~np.isin(groups, groups[is_untrained_stratum[strata]])
    return reduced_mask if reduced_mask.any() else holdout_mask
