"""A minimal builder of ONNX graphs."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

_DOMAINS = {"LabelEncoder": "ai.onnx.ml", "TreeEnsembleRegressor": "ai.onnx.ml", "MurmurHash3": "com.microsoft"}
_OPSET_VERSIONS = {"": 17, "ai.onnx.ml": 2, "com.microsoft": 1}


class Graph:
    """Collects ONNX nodes and constants.

    `graph.add_node("Add", a, 1.0)` adds a node and returns the name of its output. Inputs that are not names become
    constants, which are float32 unless they have a NumPy dtype.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, op_type: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        output = output or f" node {len(self.nodes)}"  # no column's name starts with a space
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, [output], domain=_DOMAINS.get(op_type, ""), **attributes))
        return output

    def add_cast(self, value: str, dtype: type[np.generic]) -> str:
        return self.add_node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def find_hashes(self, strings: str, salt: int, hashes: list[int], indices: list[int], default: int) -> str:
        """Map each string to the index that goes with its salted hash, or to `default`."""
        hashed = self.add_cast(self.add_node("MurmurHash3", strings, seed=salt, positive=1), np.int64)
        return self.add_node("LabelEncoder", hashed, keys_int64s=hashes, values_int64s=indices, default_int64=default)

    def list_opsets(self) -> list[Any]:
        domains = sorted({"", "ai.onnx.ml", *(node.domain for node in self.nodes)})
        return [helper.make_opsetid(domain, _OPSET_VERSIONS[domain]) for domain in domains]

    def add_one_hot_inputs(self, x: str, source: tuple[int, ...], category_codes: tuple[int, ...]) -> str:
        """Add nodes that gather the columns `source` of `x`.

        Where `category_codes` is not negative, the result is an indicator of whether the column equals that code.
        """
        x, codes = self.add_node("Gather", x, make_int64_array(*source), axis=1), np.array(category_codes, np.float32)
        return self.add_node("Where", codes < 0, x, self.add_cast(self.add_node("Equal", x, codes), np.float32))

    def _add_constant(self, value: Any) -> str:
        name = f" constant {len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, getattr(value, "dtype", np.float32)), name))
        return name


def make_int64_array(*values: int) -> Any:
    return np.array(values, np.int64)
