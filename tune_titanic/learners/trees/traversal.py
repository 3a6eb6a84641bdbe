"""Compiled traversal of trees from roots to leaves."""

from typing import Any

import numpy as np
from numba import types

from tune_titanic.learners.trees.arrays import TreeArrays
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import define_entry_point

_BLOCK_ROW_COUNT = 32
"""This many rows traverse a tree together, which hides the memory latency of each row."""
_CACHE_BLOCK_ROW_COUNT = 1024


def _make_readonly_array_type(dtype: Any, dimension_count: int) -> Any:
    return types.Array(dtype, dimension_count, "C", readonly=True)


@define_entry_point(
    *(
        _make_readonly_array_type(types.uint32, 1),
        _make_readonly_array_type(types.uint32, 1),
        _make_readonly_array_type(types.float32, 1),
    ),
    *(
        _make_readonly_array_type(types.uint32, 1),
        _make_readonly_array_type(types.float32, 2),
        _make_readonly_array_type(types.float32, 2),
    ),
    *(types.uint32[::1], types.float32[:, ::1]),
)
def traverse_trees(
    roots: Rows, feature: Rows, threshold: Floats, branches: Rows, values: Floats, x: Floats, nodes: Rows, sums: Floats
) -> None:
    width = values.shape[1]
    for cache_block_start in range(0, len(x), _CACHE_BLOCK_ROW_COUNT):
        for tree in range(len(roots)):
            column = tree * width % sums.shape[1]
            for start in range(
                cache_block_start, min(cache_block_start + _CACHE_BLOCK_ROW_COUNT, len(x)), _BLOCK_ROW_COUNT
            ):
                block, has_moved = x[start : start + _BLOCK_ROW_COUNT], True
                for i in range(len(block)):
                    nodes[i] = roots[tree]
                while has_moved:
                    has_moved = False
                    for i in range(len(block)):
                        node = nodes[i]
                        child = branches[np.uint64(2) * node + np.uint64(block[i, feature[node]] > threshold[node])]
                        has_moved |= child != node
                        nodes[i] = child
                for i in range(len(block)):
                    leaf = branches[np.uint64(2) * nodes[i] + np.uint64(1)]
                    for j in range(width):
                        sums[start + i, column + j] += values[leaf, j]


def add_leaf_values(trees: TreeArrays, inputs: Floats, sums: Floats) -> None:
    """Add the values of the leaves that each row of `inputs` reaches in `trees` to that row of `sums`."""
    roots, feature, branches = (array.ravel().view(np.uint32) for array in (trees.roots, trees.feature, trees.branches))
    traverse_trees(
        roots, feature, trees.threshold, branches, trees.values, inputs, np.empty(_BLOCK_ROW_COUNT, np.uint32), sums
    )
