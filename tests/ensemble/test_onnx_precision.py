"""ONNX encodes a table bit for bit like the bundle, in the columns that trees compare with thresholds."""

import numpy as np
import onnxruntime
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from tests.helpers import prepare_table
from tune_titanic.export.onnx_encoding import add_encoder_nodes, get_input_types
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing.onnx_inputs import build_input_arrays
from tune_titanic.utils.onnx_graph import Graph


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([999999, -9999, 1e12]), st.floats(0.3, 3))
def test_onnx_encodes_sentinels_and_hashed_categories_exactly(seed, sentinel, skew):
    rng = np.random.default_rng(seed)
    shops = rng.integers(400, size=600)
    amount = np.where(rng.random(600) < 0.01, sentinel, rng.lognormal(0, skew, 600))
    table = pd.DataFrame({"amount": amount, "shop": [f"bäcker {shop}" for shop in shops], "y": shops % 2})
    encoder, graph = prepare_table(table, target="y", categorical=("shop",)).encoder, Graph()
    output = helper.make_tensor_value_info(add_encoder_nodes(graph, encoder), TensorProto.FLOAT, None)
    inputs = [
        helper.make_tensor_value_info(name, element_type, ["rows"])
        for name, element_type in get_input_types(encoder).items()
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "encoder", inputs, [output], graph.constants),
        opset_imports=graph.list_opsets(),
        ir_version=8,
    )
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, build_input_arrays(encoder, read_table(table))
    )
    read_by_trees = [column.role != "ranked" for column in encoder.describe_columns()]
    np.testing.assert_array_equal(actual[:, read_by_trees], encoder.encode(read_table(table))[:, read_by_trees])
