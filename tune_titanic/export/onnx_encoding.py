"""The encoder as ONNX nodes: from one input per column to the encoded table."""

from typing import Any

import numpy as np
from onnx import TensorProto

from tune_titanic.io.normalization import MISSING_MARKERS
from tune_titanic.preprocessing.derived import PAIR_CODE_BASE, MappedColumn
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import (
    SOFT_CLIP_LIMIT,
    Feature,
    LookupFeature,
    MissingIndicator,
    OrdinalFeature,
    QuantileFeature,
    ScaledFeature,
    TextScores,
)
from tune_titanic.preprocessing.hashing import HASHED_KEY_PREFIX
from tune_titanic.preprocessing.onnx_inputs import (
    get_input_names,
    has_string_keys,
    list_known_categories,
)
from tune_titanic.schema.categories import (
    MISSING,
    Categories,
    list_spelling_variants,
    normalize_category,
)
from tune_titanic.utils.onnx_graph import Graph, make_int64_array


def get_input_types(encoder: Encoder) -> dict[str, int]:
    """Return each input's ONNX type. Numbers are float64, since centring a large float32 would lose precision."""
    return {
        name: TensorProto.STRING if has_string_keys(feature) else TensorProto.DOUBLE
        for feature in encoder.source_features
        for name in get_input_names(feature)
    }


def _map_accepted_spellings(encoder: Encoder, name: str) -> dict[str, str]:
    """Return the category for each string that the graph accepts in the column `name`."""
    categories = list_known_categories(encoder, name)
    keep_na = any(
        column.keep_na if column.name == name else name in column.part_names for column in encoder.table_schema.columns
    )
    texts = {
        MISSING,
        *MISSING_MARKERS,
        *(spelling for category in categories for spelling in list_spelling_variants(category)),
    }
    return {text: normalize_category(text, keep_na) for text in sorted(texts)} | {
        category: category for category in categories
    }


def add_encoder_nodes(graph: Graph, encoder: Encoder) -> str:
    for name, derived in encoder.derived.items():
        if isinstance(derived, MappedColumn):
            column = graph.add_node("Squeeze", _add_feature_nodes(graph, encoder, derived.feature), make_int64_array(1))
            graph.add_node("Identity", graph.add_cast(column, np.float64), output=name)
        elif derived.operation == "Pair":
            graph.add_node(
                "Add",
                graph.add_node("Mul", derived.operands[0], np.float64(PAIR_CODE_BASE)),
                derived.operands[1],
                output=name,
            )
        else:
            nan = np.array(np.nan)
            operands = (
                graph.add_node("Where", graph.add_node("IsInf", operand), nan, operand) for operand in derived.operands
            )
            graph.add_node(derived.operation, *operands, output=name)
    return graph.add_node(
        "Concat", *(_add_feature_nodes(graph, encoder, feature) for feature in encoder.features), axis=1
    )


def _add_feature_nodes(graph: Graph, encoder: Encoder, feature: Feature) -> str:
    """Add the nodes that encode `feature`, and return their float32 output [rows, width]."""
    add_node, column = graph.add_node, feature.column
    if isinstance(feature, TextScores):
        scores = (add_node("Unsqueeze", name, make_int64_array(1)) for name in get_input_names(feature))
        return graph.add_cast(add_node("Concat", *scores, axis=1), np.float32)
    if isinstance(feature, LookupFeature):
        return add_node("Gather", np.array(feature.table, np.float32), _add_key_index_nodes(graph, encoder, feature))
    if isinstance(feature, OrdinalFeature):
        value = _add_key_index_nodes(graph, encoder, feature)
    else:
        is_missing = add_node("Or", add_node("IsNaN", column), add_node("IsInf", column))
        value = (
            is_missing
            if isinstance(feature, MissingIndicator)
            else _add_numeric_nodes(graph, feature, add_node("Where", is_missing, np.array(feature.fill), column))
        )
    return add_node("Unsqueeze", graph.add_cast(value, np.float32), make_int64_array(1))


def _add_numeric_nodes(graph: Graph, feature: ScaledFeature | QuantileFeature, x: str) -> str:
    add_node = graph.add_node
    if isinstance(feature, QuantileFeature):  # Piecewise linear: a sum of one ramp per pair of adjacent knots.
        knots, ranks = np.array(feature.knots), np.array(feature.ranks)
        ramp_positions = add_node(
            "Div", add_node("Sub", add_node("Unsqueeze", x, make_int64_array(1)), knots[:-1]), np.diff(knots)
        )
        return add_node(
            "Add",
            add_node("MatMul", add_node("Clip", ramp_positions, np.array(0.0), np.array(1.0)), np.diff(ranks)),
            np.array(ranks[0]),
        )
    z = add_node("Div", add_node("Sub", x, np.array(feature.center)), np.array(feature.scale))
    # The same float32 operations as `ScaledFeature`: a tree's threshold may lie one ulp from a saturated value.
    z = graph.add_cast(add_node("Clip", z, np.array(-1e15), np.array(1e15)), np.float32)
    if not feature.squash:
        return z
    ratio = add_node("Div", z, np.float32(SOFT_CLIP_LIMIT))
    return add_node("Div", z, add_node("Sqrt", add_node("Add", add_node("Mul", ratio, ratio), np.float32(1))))


def _add_key_index_nodes(graph: Graph, encoder: Encoder, feature: OrdinalFeature | LookupFeature) -> str:
    keys: dict[str, Any]
    if has_string_keys(feature):
        spellings = _map_accepted_spellings(encoder, feature.column)
        key_indices = feature.find_key_indices(
            Categories(list(spellings.values()), np.arange(len(spellings), dtype=np.int32))
        ).tolist()
        key_values, keys = feature.column, {"keys_strings": list(spellings)}
    else:
        key_indices = list(range(len(feature.keys)))
        key_values = graph.add_cast(feature.column, np.float32)
        keys = {"keys_floats": list(map(float, feature.keys))}
    indices = graph.add_node(
        "LabelEncoder", key_values, values_int64s=key_indices, default_int64=len(feature.keys), **keys
    )
    hashed = {
        int(key.removeprefix(HASHED_KEY_PREFIX)): index
        for index, key in enumerate(map(str, feature.keys))
        if key.startswith(HASHED_KEY_PREFIX)
    }
    if feature.salt is None or not hashed:
        return indices
    by_hash = graph.find_hashes(key_values, feature.salt, list(hashed), list(hashed.values()), len(feature.keys))
    return graph.add_node("Min", indices, by_hash)
