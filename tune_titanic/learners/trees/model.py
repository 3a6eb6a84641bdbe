"""The trained trees of a trial."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import Model, Parameters
from tune_titanic.learners.trees.arrays import TreeArrays
from tune_titanic.learners.trees.spec import PROBABILITY_SMOOTHING, Architecture
from tune_titanic.utils.arrays import Floats

if TYPE_CHECKING:
    from torch import nn

    from tune_titanic.utils.onnx_graph import Graph

_OPERATIONS_PER_TREE = 500
"""One tree traversal takes about as long as this many MLP operations."""


def build_tree_inputs(architecture: Architecture, x: Floats) -> Floats:
    inputs, category_codes = x.take(architecture.source, axis=1), np.array(architecture.category_codes, np.float32)
    return np.where(category_codes < 0, inputs, inputs == category_codes) if category_codes.max() >= 0 else inputs


def convert_sums_to_outputs(architecture: Architecture, sums: Floats) -> Floats:
    """Convert the `sums` of leaf values to outputs on the scale of an MLP's outputs."""
    z = np.log(sums + np.float32(PROBABILITY_SMOOTHING)) if architecture.uses_logarithm else sums
    z = z * np.float32(architecture.factor) + np.array(architecture.offsets, np.float32)
    if architecture.link.kind != "softmax":
        return z
    exponentials = np.exp(z - z.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


class TreeModel(Model):
    """Averages the replicas' leaf sums before any transformation. The parameters are the fields of `TreeArrays`."""

    architecture: Architecture

    def __init__(self, architecture: Architecture, parameters: Parameters) -> None:
        self.architecture, self.parameters, self.learner = architecture, parameters, architecture.learner

    @property
    def replicas(self) -> list[TreeArrays]:
        fields = TreeArrays(**self.parameters)
        return [TreeArrays(*arrays) for arrays in zip(*fields, strict=True)]

    @property
    def cost(self) -> float:
        return _OPERATIONS_PER_TREE * self.parameters["roots"].shape[1]

    def select_replicas(self, replicas: NDArray[np.integer]) -> "TreeModel":
        return TreeModel(self.architecture, {name: value[replicas] for name, value in self.parameters.items()})

    def predict(self, x: Floats) -> Floats:
        # Deferred: importing Numba takes longer than loading a bundle.
        from tune_titanic.learners.trees.traversal import add_leaf_values

        inputs = build_tree_inputs(self.architecture, x)
        sums = np.zeros((len(x), self.architecture.output_count), np.float32)
        for replica in self.replicas:
            add_leaf_values(replica, inputs, sums)
        return self.architecture.link.to_predictions(
            convert_sums_to_outputs(self.architecture, sums / np.float32(self.replica_count))
        )

    def estimate_column_usage(self, column_count: int) -> NDArray[np.floating]:
        trees = self.replicas[0]
        return np.bincount(np.take(self.architecture.source, trees.feature[~trees.is_leaf]), None, column_count).astype(
            float
        )

    def add_onnx_nodes(self, graph: "Graph", x: str) -> str:
        from tune_titanic.learners.trees.onnx_nodes import add_tree_nodes

        return add_tree_nodes(graph, self.architecture, self.replicas, x)

    def to_torch_module(self) -> "nn.Module":
        from tune_titanic.learners.trees.torch_trees import MeanOfTrees

        return MeanOfTrees(self.architecture, self.replicas)
