"""The summary of the training table for the console and the report."""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import ScaledFeature
from tune_titanic.schema.numbers import Numbers

_BIN_COUNT = 24
_MAX_IMPUTATIONS = 12


class Imputation(BaseModel):
    """A column's histogram before and after its missing values are imputed."""

    model_config = ConfigDict(extra="forbid")

    column: str
    edges: list[float]
    before: list[int]
    after: list[int]


class TableSummary(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str
    row_count: int
    validation: str
    checked_order: str | None = None
    """The name of the detected time order, if the plan has a temporal check."""
    excluded_columns: dict[str, str]
    notes: list[str]
    imputations: list[Imputation]

    @model_validator(mode="before")
    @classmethod
    def _drop_format_1_keys(cls, stored: Any) -> Any:
        """Remove `class_counts`, which format 1 stored and nothing reads."""
        if isinstance(stored, dict):
            return {key: value for key, value in stored.items() if key != "class_counts"}
        return stored


def summarize_imputations(encoder: Encoder, values: dict[str, Any]) -> list[Imputation]:
    imputations: dict[str, Imputation] = {}
    for feature in encoder.features:
        if isinstance(feature, ScaledFeature) and len(imputations) < _MAX_IMPUTATIONS:
            (name,) = encoder.get_source_columns(feature.column)
            after = values[feature.column]
            before = values[name] if isinstance(values.get(name), np.ndarray) else after
            if name not in imputations and 0 < np.isnan(before).sum() < len(before):
                imputations[name] = _summarize_imputation(name, before, np.where(np.isnan(after), feature.fill, after))
    return list(imputations.values())


def _summarize_imputation(column: str, before: Numbers, after: Numbers) -> Imputation:
    """Return histograms of `before` and `after` on common bins. Outliers are clipped into the outer bins."""
    edges = np.histogram_bin_edges(after, _BIN_COUNT, tuple(np.quantile(after, [0.002, 0.998])))
    counts = [
        np.histogram(numbers[~np.isnan(numbers)].clip(edges[0], edges[-1]), edges)[0].tolist()
        for numbers in (before, after)
    ]
    return Imputation(column=column, edges=edges.tolist(), before=counts[0], after=counts[1])
