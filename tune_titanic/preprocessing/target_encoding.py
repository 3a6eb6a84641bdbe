"""Target and frequency encodings, which are computed separately for each split."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.preprocessing.features import Feature, LookupFeature
from tune_titanic.schema.categories import Categories
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Doubles, Labels, Rows

Keys = NDArray[np.integer]
MIN_STORED_ROWS = 3
"""A model stores no cell value, as text or as a number, that occurs in fewer rows."""
_MIN_CODE_WIDTH, _MAX_TABLE_CELLS, _MAX_ENCODED_CELLS = 10, 500_000, 5_000_000
"""A target encoding of many classes is narrowed until its table and its encoded column fit these sizes."""
_MAX_CORRECTED_COUNT = 20
_MIN_EFFECT_Z_SCORE = 3.0
_SMOOTHING_WEIGHT = 10.0
_INNER_FOLD_COUNT = 10
_MAX_TARGET_WIDTH = 6


@dataclass(frozen=True)
class LabeledRows:
    """The labelled rows that features are fitted on."""

    task: Task
    labels: Labels
    groups: Rows

    def __getitem__(self, rows: Any) -> "LabeledRows":
        return LabeledRows(self.task, self.labels[rows], self.groups[rows])

    @cached_property
    def strata(self) -> Keys:
        return self.task.compute_strata(self.labels.y, 2)

    @cached_property
    def _has_groups(self) -> bool:
        return bool(np.bincount(self.groups).max() > 1)

    def assign_inner_folds(self, fold_count: int) -> Keys:
        return np.random.default_rng(0).permutation(self.groups.max() + 1)[self.groups] % fold_count

    def compute_centered_targets(self) -> Doubles:
        """Return the labels as centred regression targets, [rows, at most `_MAX_TARGET_WIDTH`]."""
        row_count = len(self.labels)
        targets = self.task.sum_targets_by_category(
            np.arange(row_count), row_count, Labels.create_unweighted(self.labels.y)
        )
        targets = targets @ create_class_codes(targets.shape[1], _MAX_TARGET_WIDTH)
        return targets - targets.mean(axis=0)

    def count_groups(self, values: Categories) -> dict[str, int]:
        """Return the number of groups that have each category, in descending order."""
        independent = Categories(values.categories, values.codes[self.select_independent_rows(values.codes)])
        counts = zip(values.categories, independent.count_rows().tolist(), strict=True)
        return dict(sorted((item for item in counts if item[1]), key=lambda item: (-item[1], item[0])))

    def list_common_categories(self, values: Categories) -> list[str]:
        """Return the categories that a model may store as text: those of `MIN_STORED_ROWS` rows and two groups."""
        row_counts = dict(zip(values.categories, values.count_rows().tolist(), strict=True))
        group_counts = self.count_groups(values)
        return [key for key, count in group_counts.items() if count > 1 and row_counts[key] >= MIN_STORED_ROWS]

    def has_category_effect(self, keys: Keys) -> bool:
        """Return whether rows of different groups that share a key have more similar labels than by chance."""
        rows = np.arange(len(keys))[self.select_independent_rows(keys)]
        rows = rows[np.random.default_rng(0).permutation(len(rows))]
        rows = rows[np.argsort(keys[rows], kind="stable")]
        is_pair, strata = keys[rows[1:]] == keys[rows[:-1]], self.task.compute_strata(self.labels.y, 4)[rows]
        chance = np.square(np.bincount(strata) / len(strata)).sum()
        excess = np.sum((strata[1:] == strata[:-1])[is_pair]) - chance * is_pair.sum()
        return bool(excess > _MIN_EFFECT_Z_SCORE * np.sqrt(is_pair.sum() * chance * (1 - chance)))

    def select_independent_rows(self, keys: Keys) -> Any:
        """Return an index that keeps one row per group for each of `keys`, so that no group is counted twice."""
        if not self._has_groups:
            return slice(None)
        return np.unique(keys.astype(np.int64) * (self.groups.max() + 1) + self.groups, return_index=True)[1]


class SupervisedEncoder(ABC):
    @property
    @abstractmethod
    def unfitted_feature(self) -> Feature:
        """The feature before it is fitted to labels."""

    @abstractmethod
    def fit(self, values: Any, labeled_rows: LabeledRows) -> Feature:
        """Return the feature for new rows, fitted on `values` and all of `labeled_rows`."""

    @abstractmethod
    def encode_for_split(
        self, values: Any, rows: Rows, labeled_rows: LabeledRows, blocks: Rows | None
    ) -> NDArray[np.floating]:
        """Encode all `values` from the labels of the training `rows`, excluding those of each row's own group.

        `labeled_rows` and `blocks` are aligned with `rows`. `blocks` holds time block indices if the split is
        time-ordered, and is None otherwise.
        """


@dataclass(frozen=True)
class TargetEncoder(SupervisedEncoder):
    """A target encoding. `encode_totals` maps target sums, [keys, classes], to the feature's columns."""

    lookup: LookupFeature
    encode_totals: Callable[[Doubles], Doubles]
    leave_one_out: bool = False

    @property
    def unfitted_feature(self) -> LookupFeature:
        return self.lookup

    def fit(self, values: Any, labeled_rows: LabeledRows) -> LookupFeature:
        table = self.encode_totals(self._sum_targets_by_key(self.lookup.find_key_indices(values), labeled_rows))
        return self.lookup.model_copy(update={"table": table.tolist()})

    def encode_for_split(self, values: Any, rows: Rows, labeled_rows: LabeledRows, blocks: Rows | None) -> Doubles:
        keys = self.lookup.find_key_indices(values)
        columns = self.encode_totals(self._sum_targets_by_key(keys[rows], labeled_rows))[keys]
        if blocks is None:
            columns[rows] = self._encode_out_of_fold(keys[rows], labeled_rows)
        else:
            columns[rows] = self._encode_from_earlier_blocks(keys[rows], labeled_rows, blocks)
        return columns

    def _encode_out_of_fold(self, keys: Keys, labeled_rows: LabeledRows) -> Doubles:
        """Encode the `keys` of training rows out of fold, with `_INNER_FOLD_COUNT` inner folds of groups.

        The alternative, `leave_one_out`, leaks the label into a mean: within a category, positive rows get a lower
        value than negative ones.
        """
        totals, groups = self._sum_targets_by_key(keys, labeled_rows), labeled_rows.groups
        if self.leave_one_out:
            pairs = np.unique(keys.astype(np.int64) * (groups.max() + 1) + groups, return_inverse=True)[1]
            group_totals = labeled_rows.task.sum_targets_by_category(pairs, pairs.max() + 1, labeled_rows.labels)[pairs]
            return self.encode_totals((totals[keys] - group_totals).round(9).clip(0))
        folds = labeled_rows.assign_inner_folds(_INNER_FOLD_COUNT)
        encoded = np.empty((len(keys), self.lookup.width))
        for rows in (np.flatnonzero(folds == fold) for fold in range(_INNER_FOLD_COUNT)):
            encoded[rows] = self.encode_totals(
                (totals - self._sum_targets_by_key(keys[rows], labeled_rows[rows])).clip(0)
            )[keys[rows]]
        return encoded

    def _encode_from_earlier_blocks(self, keys: Keys, labeled_rows: LabeledRows, blocks: Rows) -> Doubles:
        """Encode the `keys` of time-ordered training rows from the labels of earlier `blocks` only."""
        encoded, totals = np.empty((len(keys), self.lookup.width)), self._sum_targets_by_key(keys[:0], labeled_rows[:0])
        for rows in (np.flatnonzero(blocks == block) for block in np.unique(blocks)):
            encoded[rows] = self.encode_totals(totals)[keys[rows]]
            totals += self._sum_targets_by_key(keys[rows], labeled_rows[rows])
        return encoded

    def _sum_targets_by_key(self, keys: Keys, labeled_rows: LabeledRows) -> Doubles:
        """Return the target sums, [len(lookup.keys) + 1, classes]. The last row is for unknown values and is zero."""
        totals = labeled_rows.task.sum_targets_by_category(keys, len(self.lookup.keys) + 1, labeled_rows.labels)
        totals[-1] = 0
        return totals


@dataclass(frozen=True)
class FrequencyEncoder(SupervisedEncoder):
    """The logarithm of a key's count. A labelled row does not count itself, since a new row cannot either."""

    lookup: LookupFeature
    counts: NDArray[np.integer]
    min_count: int

    @classmethod
    def from_counts(cls, lookup: LookupFeature, counts: Any, min_count: int) -> "FrequencyEncoder":
        counts = np.r_[counts, 0]
        table = (np.log1p(counts) / np.log1p(counts.max())).round(4)[:, None]
        return cls(lookup.model_copy(update={"table": table.tolist()}), counts, min_count)

    @property
    def unfitted_feature(self) -> LookupFeature:
        return self.lookup

    def fit(self, values: Any, labeled_rows: LabeledRows) -> LookupFeature:
        return self.lookup

    def encode_for_split(self, values: Any, rows: Rows, labeled_rows: LabeledRows, blocks: Rows | None) -> Doubles:
        counts = self.counts[self.lookup.find_key_indices(values)]
        is_counted = np.ones(len(counts), bool) if blocks is None else np.isin(np.arange(len(counts)), rows)
        counts = counts - (is_counted & (counts <= _MAX_CORRECTED_COUNT))
        counts[counts < self.min_count] = 0
        return (np.log1p(counts) / np.log1p(self.counts.max())).round(4)[:, None]


def create_class_codes(class_count: int, max_width: int) -> Doubles:
    """Return [classes, width]: indicators of all but the last class, or else a projection that separates them all."""
    if class_count - 1 <= max_width:
        return np.eye(class_count)[:, :-1]
    return np.linalg.qr(np.random.default_rng(0).normal(size=(class_count, max_width)))[0]


def create_target_encoder(lookup: LookupFeature, labeled_rows: LabeledRows, min_count: int) -> TargetEncoder:
    """Encode how far the class fractions of each of `lookup`'s keys lie from the overall ones.

    The keys were selected from all labelled rows, for having `min_count` or more. A split ignores those with fewer of
    its own training rows, or its validation rows would know keys that new rows cannot.
    """
    width_limit = min(_MAX_TABLE_CELLS // len(lookup.keys), _MAX_ENCODED_CELLS // len(labeled_rows.labels))
    max_width = max(_MIN_CODE_WIDTH, width_limit if lookup.role == "plain" else 0)
    codes = create_class_codes(labeled_rows.task.output_count, max_width)

    def encode_totals(totals: Doubles) -> Doubles:
        by_class = totals.sum(axis=0)
        prior, key_totals = by_class / max(by_class.sum(), 1e-9), totals.sum(axis=1, keepdims=True)
        deviations = (
            2 * (totals - key_totals * prior) / (key_totals + _SMOOTHING_WEIGHT) / np.sqrt(prior * (1 - prior) + 1e-3)
        )
        return (deviations @ codes * (key_totals >= min_count - 1 + 1e-6)).round(5)

    table = [[0.0] * codes.shape[1]] * (len(lookup.keys) + 1)
    return TargetEncoder(lookup.model_copy(update={"table": table}), encode_totals)


def has_value_specific_effects(keys: Keys, strata: Keys) -> bool:
    """Return whether adjacent `keys` of a number differ in their `strata` far more than by chance (chi-square).

    Such a number is partly a code, such as a price or a tax bracket, so its exact values are worth encoding.
    """
    stratum_count = strata.max() + 1
    counts = np.bincount(keys * stratum_count + strata, minlength=(keys.max() + 1) * stratum_count).reshape(
        -1, stratum_count
    )
    counts = counts[counts.any(axis=1)]
    pairs = np.stack([counts[:-1], counts[1:]])
    by_class, by_value = pairs.sum(axis=0), pairs.sum(axis=2, keepdims=True)
    expected = by_value * by_class / by_value.sum(axis=0)
    chi_square = ((pairs - expected) ** 2 / np.maximum(expected, 1e-9)).sum()
    degrees_of_freedom = ((by_class > 0).sum(axis=1) - 1).sum()
    return bool(chi_square > 2 * degrees_of_freedom + 4 * np.sqrt(2 * degrees_of_freedom))
