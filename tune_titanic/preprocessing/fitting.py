"""Selection and fitting of the features of one column."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from tune_titanic.preprocessing.features import (
    Feature,
    LookupFeature,
    MissingIndicator,
    OrdinalFeature,
    QuantileFeature,
    Role,
    ScaledFeature,
)
from tune_titanic.preprocessing.hashing import derive_salt, format_hashed_keys
from tune_titanic.preprocessing.target_encoding import (
    MIN_STORED_ROWS,
    FrequencyEncoder,
    LabeledRows,
    SupervisedEncoder,
    create_target_encoder,
    has_value_specific_effects,
)
from tune_titanic.preprocessing.text import create_text_features
from tune_titanic.schema.categories import MISSING, Categories, Texts
from tune_titanic.schema.numbers import Numbers
from tune_titanic.utils.arrays import Floats

FittedFeature: TypeAlias = Feature | SupervisedEncoder
MAX_ONE_HOT_CATEGORIES = 48
"""At most this many of a column's most frequent categories are one-hot encoded."""
MAX_KEYS = 50_000
_MIN_RARE_FRACTION = 0.01
_MAX_EMBEDDED_CATEGORIES, _MIN_EMBEDDED_ROWS = 500, 5
_KNOT_COUNT = 64
_FIT_ROWS = 100_000


def fit_column(
    name: str, values: Numbers | Categories, labeled_rows: LabeledRows, is_id: bool = False
) -> list[FittedFeature]:
    """Return the features of the column `name`, fitted on its training `values`.

    If `is_id` is true, no category is stored as text.
    """
    if isinstance(values, Texts):
        return [*create_text_features(name, values, labeled_rows)]
    if isinstance(values, Categories):
        return _fit_category(name, values, labeled_rows, is_id)
    is_missing = np.isnan(values)
    features: list[FittedFeature] = [MissingIndicator(column=name)] if is_missing.any() else []
    observed = values[~is_missing]
    sample = observed[:: len(observed) // _FIT_ROWS + 1]
    if len(observed) and sample.min() == sample.max():
        sample = observed
    distinct = np.unique(sample)
    if len(distinct) < 2:
        return features
    low, median, high = np.quantile(sample, [0.25, 0.5, 0.75])
    if len(distinct) == 2:
        return [
            ScaledFeature(column=name, fill=median, center=distinct.mean(), scale=np.ptp(distinct) / 2, squash=True),
            *features,
        ]

    scale = max((high - low) / 1.35, np.abs(sample - median).mean())
    features.append(ScaledFeature(column=name, role="scaled", fill=median, center=median, scale=scale, squash=True))
    features.append(fit_quantile_feature(name, "ranked", sample))
    if 20 < len(distinct) <= min(len(sample) / 20, 1000):
        features += _create_numeric_target_encoders(name, values, np.unique(distinct.astype(np.float32)), labeled_rows)
    return features


def fit_quantile_feature(name: str, role: Role, sample: Numbers) -> QuantileFeature:
    """Fit a quantile transform to `sample`.

    Ranks average those by row and by distinct value, so that the nonzero values of a sparse column stay spread out.
    """
    sample = sample[~np.isnan(sample)]
    distinct, counts = np.unique(sample, return_counts=True)
    ranks = (counts.cumsum() - counts / 2) / len(sample) + np.linspace(0, 1, len(distinct))
    ranks = 2 * (ranks - ranks[0]) / (np.ptp(ranks) or 1) - 1
    knots = np.unique(np.searchsorted(ranks, np.linspace(-1, 1, _KNOT_COUNT)).clip(max=len(ranks) - 1))
    # A knot at a rare value would disclose a row's cell, so it is shifted by 25% towards the next value.
    neighbours = np.r_[distinct[1:], distinct[-2:][0]]
    stored = np.where(counts < MIN_STORED_ROWS, 0.75 * distinct + 0.25 * neighbours, distinct)[knots]
    stored, first_indices = np.unique(stored, return_index=True)
    return QuantileFeature(
        column=name,
        role=role,
        fill=np.median(sample),
        knots=stored.tolist(),
        ranks=ranks[knots[first_indices]].tolist(),
    )


def _create_numeric_target_encoders(
    name: str, values: Numbers, distinct: Floats, labeled_rows: LabeledRows
) -> list[FittedFeature]:
    """Return a target encoder for the `distinct` values of a number if they have value-specific effects.

    This is decided once for all folds: an input that is constant in training must not vary at prediction.
    """
    keys = OrdinalFeature(column=name, keys=distinct.tolist()).find_key_indices(values)
    rows = labeled_rows.select_independent_rows(keys)
    keys, strata = keys[rows], labeled_rows.strata[rows]
    frequent_values = distinct[np.bincount(keys, minlength=len(distinct) + 1)[:-1] >= MIN_STORED_ROWS]
    is_known = keys < len(distinct)
    if not len(frequent_values) or not has_value_specific_effects(keys[is_known], strata[is_known]):
        return []
    return [
        create_target_encoder(
            create_lookup(name, "value_rate", frequent_values.tolist()), labeled_rows, MIN_STORED_ROWS
        )
    ]


def _fit_category(name: str, values: Categories, labeled_rows: LabeledRows, is_id: bool) -> list[FittedFeature]:
    """Return the features of a categorical column.

    Rare categories are kept, as salted hashes, if they cover enough rows and have an effect on the labels.
    """
    counts, common = labeled_rows.count_groups(values), labeled_rows.list_common_categories(values)
    rare_fraction = 1 - values.count_rows()[pd.Index(values.categories).isin(common)].sum() / len(values.codes)
    keeps_rare = rare_fraction > _MIN_RARE_FRACTION and labeled_rows.has_category_effect(values.codes)
    categories = [key for key in counts if counts[key] > is_id][:MAX_KEYS] if keeps_rare else common[:MAX_KEYS]
    hashed = sorted(set(categories) - set(() if is_id else common) - {MISSING})
    salt = derive_salt(counts) if hashed else None
    keys = dict(zip(categories, categories, strict=True))
    keys |= {} if salt is None else zip(hashed, format_hashed_keys(hashed, salt), strict=True)

    def create_ordinal_features(role: Role, selected: list[str]) -> list[FittedFeature]:
        selected_keys = [keys[key] for key in selected]
        return (
            [OrdinalFeature(column=name, role=role, keys=selected_keys, salt=salt if is_id else None)]
            if selected
            else []
        )

    if len(categories) <= MAX_ONE_HOT_CATEGORIES and not keeps_rare:
        return create_ordinal_features("levels", common)
    one_hot_count = MAX_ONE_HOT_CATEGORIES // (1 if len(common) <= MAX_ONE_HOT_CATEGORIES else 2)
    embedded = [key for key in common[one_hot_count:][:_MAX_EMBEDDED_CATEGORIES] if counts[key] >= _MIN_EMBEDDED_ROWS]
    lookup, key_counts = create_lookup(name, "plain", list(keys.values()), salt), [counts[key] for key in categories]
    min_count = min(key_counts) if len(categories) < len(counts) else 0
    return [
        *create_ordinal_features("levels", common[:one_hot_count]),
        *create_ordinal_features("many_levels", embedded),
        *create_keyed_features(lookup, key_counts, labeled_rows, min(min_count, MIN_STORED_ROWS)),
    ]


def create_lookup(name: str, role: Role, keys: list[Any], salt: int | None = None) -> LookupFeature:
    return LookupFeature(column=name, role=role, keys=keys, salt=salt, table=[[0.0]] * (len(keys) + 1))


def create_keyed_features(
    lookup: LookupFeature, counts: Any, labeled_rows: LabeledRows, min_count: int
) -> list[FittedFeature]:
    """Return the frequency encoder and the target encoder of `lookup`, which has too many keys for one-hot inputs."""
    return [
        FrequencyEncoder.from_counts(lookup, counts, min_count),
        create_target_encoder(lookup, labeled_rows, min_count),
    ]
