"""Feature generation: pairs of categories, deviations from a category's mean, and arithmetic on two numbers.

Each split selects, on its own training rows, the candidates that best explain the residuals of an additive model of the
columns. The encoder holds the union of all selections, and a split's models read only that split's selection.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from typing import Any, get_args

import numpy as np

from tune_titanic.preprocessing.derived import (
    PAIR_CODE_BASE,
    CombinedColumn,
    DerivedColumns,
    MappedColumn,
    Operation,
    add_derived_columns,
)
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.preprocessing.features import LookupFeature, OrdinalFeature
from tune_titanic.preprocessing.fitting import FittedFeature, create_keyed_features, create_lookup, fit_quantile_feature
from tune_titanic.preprocessing.residuals import Residuals, assign_quantile_bins
from tune_titanic.preprocessing.target_encoding import MIN_STORED_ROWS, Keys, LabeledRows
from tune_titanic.schema.categories import Categories, Texts
from tune_titanic.schema.schema import ColumnValues
from tune_titanic.utils.arrays import Rows

_SAMPLE_SIZE = 8_000
_MAX_COLUMNS = 200
"""No inputs are generated for a table with more columns."""
_MAX_OPERANDS = 11
"""The number of numeric columns, and of categorical ones, that are combined: those with the highest univariate gain."""
_MAX_SELECTED_BY_FAMILY: dict[InputFamily, int] = {"pairs": 16, "group_by": 4, "arithmetic": 14}
_ARITHMETIC_OPERATIONS: tuple[Operation, ...] = ("Sub", "Div", "Add", "Mul")
_MIN_GROUPS, _GROUP_PRIOR_ROWS = 4, 3
_MIN_PAIR_ROWS, _MAX_PAIRS = 2, 5_000


@dataclass
class FeatureGenerator:
    values: ColumnValues
    labeled_rows: LabeledRows
    families: Collection[InputFamily]
    _derived: DerivedColumns = field(default_factory=dict)
    """All candidates registered so far."""
    _sampled_values: dict[str, Any] = field(default_factory=dict)
    _bins: dict[str, Keys] = field(default_factory=dict)

    @cached_property
    def _sample_rows(self) -> Rows:
        row_count = len(self.labeled_rows.labels)
        return np.sort(np.random.default_rng(0).permutation(row_count)[:_SAMPLE_SIZE]).astype(np.int32)

    def select_derived_columns(self, training: Rows) -> dict[str, InputFamily]:
        """Return the derived columns with the highest gain on the `training` rows, each with its family."""
        names = sorted(name for name, column in self.values.items() if not isinstance(column, Texts))
        if not (self.families and 1 < len(names) <= _MAX_COLUMNS):
            return {}
        is_training = np.isin(self._sample_rows, training)
        numbers = [name for name in names if not isinstance(self.values[name], Categories)]
        categories = [self._register_code_column(name) for name in names if name not in numbers]
        bins_by_column = {name: self._get_bins(name)[is_training] for name in (*numbers, *categories)}
        residuals = Residuals(self.labeled_rows[self._sample_rows[is_training]])
        univariate_gains = {name: residuals.compute_gain(bins) for name, bins in bins_by_column.items()}
        residuals.remove_additive_effects(list(bins_by_column.values()))
        numbers = [name for name in numbers if bins_by_column[name].max() > 2]
        numbers, categories = (
            sorted(operands, key=lambda name: -univariate_gains[name])[:_MAX_OPERANDS]
            for operands in (numbers, categories)
        )
        selected: dict[str, InputFamily] = {}
        for family in (family for family in get_args(InputFamily) if family in self.families):
            candidates = {
                name: self._get_bins(name)[is_training]
                for name in self._generate_candidates(family, numbers, categories)
            }
            selected |= dict.fromkeys(
                residuals.select_best_candidates(candidates, _MAX_SELECTED_BY_FAMILY[family]), family
            )
        return selected

    def _generate_candidates(self, family: InputFamily, numbers: list[str], categories: list[str]) -> Iterator[str]:
        if family == "pairs":
            return (self._register_combined_column("Pair", *pair) for pair in combinations(sorted(categories), 2))
        if family == "arithmetic":
            return (
                self._register_combined_column(operation, *pair)
                for pair in combinations(sorted(numbers), 2)
                for operation in _ARITHMETIC_OPERATIONS
            )
        groups = [name for name in categories if self._get_bins(name).max() >= _MIN_GROUPS]
        return (
            self._register_combined_column("Sub", number, self._register_group_mean_column(number, group))
            for number, group in product(numbers, groups)
        )

    def _register_code_column(self, column: str) -> str:
        if (name := f" {column!r}") not in self._derived:
            categories: Any = self.values[column]
            keys = self.labeled_rows.list_common_categories(categories)[: PAIR_CODE_BASE - 1]
            self._derived[name] = MappedColumn(feature=OrdinalFeature(column=column, keys=keys))
        return name

    def _register_group_mean_column(self, number: str, codes: str) -> str:
        """Register the mean of `number` by `codes`, and return the new column's name.

        The means are computed on the sampled rows without labels, and shrunk towards the overall median.
        """
        if (name := f" mean({number!r},{codes})") not in self._derived:
            numbers, keys = self._get_sampled_values(number), self._get_sampled_values(codes).astype(int)
            is_known, category_count = ~np.isnan(numbers), len(self._derived[codes].feature.keys)  # type: ignore[union-attr]
            center = np.median(numbers[is_known])
            sums, counts = (
                np.bincount(keys[is_known], weights, category_count + 1)
                for weights in (numbers[is_known] - center, None)
            )
            means = (center + sums / (counts + _GROUP_PRIOR_ROWS)).clip(-1e38, 1e38).astype(np.float32)
            lookup = LookupFeature(
                column=codes, keys=np.arange(category_count, dtype=float).tolist(), table=means[:, None].tolist()
            )
            self._derived[name] = MappedColumn(feature=lookup)
        return name

    def _register_combined_column(self, operation: Operation, left: str, right: str) -> str:
        if (name := f" {operation}({left!r},{right!r})") not in self._derived:
            self._derived[name] = CombinedColumn(operation=operation, operands=(left, right))
        return name

    def _get_sampled_values(self, name: str) -> Any:
        if name not in self._sampled_values:
            column = self._derived.get(name)
            self._sampled_values[name] = (
                column.compute_values(*map(self._get_sampled_values, column.operands))
                if column
                else self.values[name][self._sample_rows]
            )
        return self._sampled_values[name]

    def _get_bins(self, name: str) -> Keys:
        if name not in self._bins:
            column = self._derived.get(name)
            is_code = isinstance(column, MappedColumn) or (column is not None and column.operation == "Pair")
            self._bins[name] = (
                np.unique(self._get_sampled_values(name), return_inverse=True)[1]
                if is_code
                else assign_quantile_bins(self._get_sampled_values(name))
            )
        return self._bins[name]

    def fit(self, selected: dict[str, InputFamily]) -> tuple[DerivedColumns, list[FittedFeature], ColumnValues]:
        """Return the definitions of the `selected` columns, their features, and `values` with the pair codes added."""
        required = set(selected)
        for name, column in reversed(self._derived.items()):
            required.update(column.operands if name in required else ())
        derived = {name: column for name, column in self._derived.items() if name in required}
        pairs = {
            name: column
            for name, column in derived.items()
            if isinstance(column, MappedColumn) or column.operation == "Pair"
        }
        values, fitted = add_derived_columns(self.values, pairs), list[FittedFeature]()
        for name, family in sorted(selected.items()):
            if family == "pairs":
                fitted += self._create_pair_features(name, values[name])
                continue
            # In float32, results that differ only by rounding error get the same rank.
            feature = fit_quantile_feature(
                name, family, self._get_sampled_values(name).clip(-1e38, 1e38).astype(np.float32).astype(float)
            )
            fitted += [feature] if len(feature.knots) > 1 else []
        return derived, fitted, values

    def _create_pair_features(self, name: str, codes: Any) -> list[FittedFeature]:
        keys, counts = np.unique(
            codes[self.labeled_rows.select_independent_rows(codes.astype(int))], return_counts=True
        )
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(np.sum(counts >= _MIN_PAIR_ROWS), _MAX_PAIRS)])
        if not len(kept):
            return []
        lookup = create_lookup(name, "pairs", keys[kept].tolist())
        return create_keyed_features(lookup, counts[kept], self.labeled_rows, min(counts[kept].min(), MIN_STORED_ROWS))
