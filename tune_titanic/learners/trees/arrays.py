"""The array representation of decision trees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import Parameters
from tune_titanic.utils.arrays import Floats, Rows


class TreeArrays(NamedTuple):
    """Trees as flat arrays. A row moves to `branches[node, x[feature[node]] > threshold[node]]` until it is at a leaf.

    A leaf has an infinite threshold and is its own first branch. Its second branch, which is never taken, is its row
    index in `values`. If `values` has fewer columns than there are outputs, the trees cycle through the outputs.
    """

    roots: Rows
    feature: Rows
    threshold: Floats
    branches: Rows
    values: Floats

    @classmethod
    def from_nodes(
        cls, roots: Any, feature: Any, threshold: NDArray[np.float64], branches: Any, values: Any
    ) -> "TreeArrays":
        """Convert a library's node arrays, in which a leaf has a negative `feature`. `values` has one row per leaf."""
        leaves, branches = np.flatnonzero(feature < 0), branches.astype(np.int32)
        branches[leaves] = np.stack([leaves, np.arange(len(leaves))], axis=1)
        # The inputs are float32, so rounding a threshold down preserves the result of every comparison.
        float32_threshold = threshold.clip(-3e38, 3e38).astype(np.float32)
        float32_threshold = np.where(
            float32_threshold > threshold, np.nextafter(float32_threshold, np.float32(-np.inf)), float32_threshold
        )
        float32_threshold[leaves] = np.inf
        return cls(
            np.array(roots, np.int32),
            feature.clip(0).astype(np.int32),
            float32_threshold,
            branches,
            values.astype(np.float32),
        )

    @property
    def is_leaf(self) -> NDArray[np.bool_]:
        return self.threshold == np.inf

    def validate_structure(self, input_count: int, output_count: int) -> None:
        """Raise ValueError unless every traversal terminates within the arrays. The kernel checks no bounds."""
        node_count, dtypes = len(self.feature), map(np.dtype, ("i4", "i4", "f4", "i4", "f4"))
        shapes = (
            (len(self.roots),),
            (node_count,),
            (node_count,),
            (node_count, 2),
            (len(self.values), self.values.shape[-1]),
        )
        if [(array.dtype, array.shape) for array in self] != list(zip(dtypes, shapes, strict=True)):
            raise ValueError("the tree arrays have invalid dtypes or shapes")
        nodes, is_leaf = np.arange(node_count), self.is_leaf
        index_bounds = (
            (self.roots, 0, node_count),
            (self.feature, 0, input_count),
            (self.branches[~is_leaf], nodes[~is_leaf, None] + 1, node_count),
            (self.branches[is_leaf, 0], nodes[is_leaf], nodes[is_leaf] + 1),
            (self.branches[is_leaf, 1], 0, len(self.values)),
        )
        if self.values.shape[1] not in (1, output_count) or not all(
            ((start <= indices) & (indices < stop)).all() for indices, start, stop in index_bounds
        ):
            raise ValueError("a tree has an out-of-range node, feature or output index")


def concatenate_trees(parts: Sequence[TreeArrays]) -> TreeArrays:
    """Concatenate the trees of `parts` in order."""
    shifted_parts, node_count, value_count = [], 0, 0
    for part in parts:
        branches = part.branches + node_count
        branches[part.is_leaf, 1] += value_count - node_count
        shifted_parts.append(part._replace(roots=part.roots + node_count, branches=branches))
        node_count, value_count = node_count + len(part.feature), value_count + len(part.values)
    return TreeArrays(*map(np.concatenate, zip(*shifted_parts, strict=True)))


def stack_replicas(replicas: Sequence[TreeArrays]) -> Parameters:
    """Pad `replicas` to equal sizes with zero-valued leaves and trees, and stack their arrays."""
    tree_count, node_count, value_count = (max(len(replica[field]) for replica in replicas) for field in (0, 1, 4))
    padded = []
    for replica in replicas:
        padding_node_count = node_count + 1 - len(replica.feature)
        padding = TreeArrays(
            roots=np.zeros(tree_count - len(replica.roots), np.int32),
            feature=np.zeros(padding_node_count, np.int32),
            threshold=np.full(padding_node_count, np.inf, np.float32),
            branches=np.stack([np.arange(padding_node_count), np.zeros(padding_node_count)], axis=1).astype(np.int32),
            values=np.zeros((value_count + 1 - len(replica.values), replica.values.shape[1]), np.float32),
        )
        padded.append(concatenate_trees([replica, padding]))
    return dict(zip(TreeArrays._fields, map(np.stack, zip(*padded, strict=True)), strict=True))
