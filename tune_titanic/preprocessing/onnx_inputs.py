"""Conversion of a table to the input arrays of an ONNX export."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.io.table import Table
from tune_titanic.preprocessing.drift import read_new_rows
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import (
    Feature,
    LookupFeature,
    OrdinalFeature,
    TextScores,
)
from tune_titanic.preprocessing.hashing import HASHED_KEY_PREFIX
from tune_titanic.schema.categories import (
    MISSING,
    Categories,
    CategoryIndex,
)


def has_string_keys(feature: Feature) -> bool:
    return isinstance(feature, OrdinalFeature | LookupFeature) and all(isinstance(key, str) for key in feature.keys)


def get_input_names(feature: Feature) -> list[str]:
    """Return the names of the graph inputs of `feature`. Free text is scored outside the graph."""
    if isinstance(feature, TextScores):
        return [
            f"{feature.column}:{part}" for part in (*(f"score{index}" for index in range(feature.width - 1)), "length")
        ]
    return [feature.column]


def build_input_arrays(encoder: Encoder, table: Table) -> dict[str, NDArray[Any]]:
    values = read_new_rows(encoder, table)
    for feature in encoder.features:
        if isinstance(feature, TextScores):
            values |= zip(get_input_names(feature), feature.encode(values[feature.column]).T, strict=True)
    arrays = {}
    for name in dict.fromkeys(name for feature in encoder.source_features for name in get_input_names(feature)):
        column = values[name]
        if isinstance(column, Categories):
            arrays[name] = _normalize_categories(column, list_known_categories(encoder, name))
        else:
            arrays[name] = column.astype(float)
    return arrays


def list_known_categories(encoder: Encoder, name: str) -> list[str]:
    keyed_features = (
        feature
        for feature in encoder.source_features
        if isinstance(feature, OrdinalFeature | LookupFeature) and feature.column == name
    )
    keys = dict.fromkeys(str(key) for feature in keyed_features for key in feature.keys)
    return [key for key in keys if not key.startswith(HASHED_KEY_PREFIX)]


def _normalize_categories(column: Categories, known: list[str]) -> NDArray[np.object_]:
    """Return `column` as strings, with `known` categories in their training spelling: the graph matches exactly."""
    indices = CategoryIndex(known)(column)
    return np.where(indices < len(known), np.array([*known, MISSING], object)[indices], column.to_array())
