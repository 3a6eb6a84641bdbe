"""ONNX export of a trial's trees."""

import numpy as np

from tune_titanic.learners.trees.arrays import TreeArrays
from tune_titanic.learners.trees.spec import PROBABILITY_SMOOTHING, Architecture
from tune_titanic.utils.onnx_graph import Graph


def add_tree_nodes(graph: Graph, architecture: Architecture, replicas: list[TreeArrays], x: str) -> str:
    add_node, inputs = graph.add_node, graph.add_one_hot_inputs(x, architecture.source, architecture.category_codes)
    total = add_node(
        "Sum", *(_add_tree_ensemble_node(graph, replica, architecture.output_count, inputs) for replica in replicas)
    )
    z = add_node("Div", total, len(replicas))
    if architecture.uses_logarithm:
        z = add_node("Log", add_node("Add", z, PROBABILITY_SMOOTHING))
    z = add_node("Add", add_node("Mul", z, architecture.factor), architecture.offsets)
    return architecture.link.add_onnx_nodes(graph, add_node("Softmax", z) if architecture.link.kind == "softmax" else z)


def _add_tree_ensemble_node(graph: Graph, trees: TreeArrays, output_count: int, inputs: str) -> str:
    """Add one node for `trees`. ONNX requires each tree's nodes to be contiguous and numbered from its root."""
    tree_ids, is_leaf = np.full(len(trees.feature), -1), trees.is_leaf
    frontier, frontier_tree_ids = np.unique(trees.roots, return_index=True)  # a replica's padding trees share one leaf
    while len(frontier):
        tree_ids[frontier] = frontier_tree_ids
        is_internal = ~is_leaf[frontier]
        frontier, frontier_tree_ids = (
            trees.branches[frontier[is_internal]].ravel(),
            frontier_tree_ids[is_internal].repeat(2),
        )
    nodes = np.argsort(tree_ids, kind="stable")[np.sum(tree_ids < 0) :]
    node_ids = np.zeros(len(tree_ids), int)
    node_ids[nodes] = np.arange(len(nodes)) - np.searchsorted(tree_ids[nodes], tree_ids[nodes])

    leaves, width = nodes[is_leaf[nodes]], trees.values.shape[1]
    values, branches = trees.values[trees.branches[leaves, 1]], np.where(is_leaf[:, None], 0, trees.branches)[nodes]
    leaf, value_column = np.nonzero((values != 0) | (np.arange(width) == 0))
    return graph.add_node(
        "TreeEnsembleRegressor",
        inputs,
        n_targets=output_count,
        nodes_treeids=tree_ids[nodes].tolist(),
        nodes_nodeids=node_ids[nodes].tolist(),
        nodes_modes=np.where(is_leaf[nodes], "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=trees.feature[nodes].tolist(),
        nodes_values=np.where(is_leaf, 0, trees.threshold)[nodes].tolist(),
        nodes_truenodeids=node_ids[branches[:, 0]].tolist(),
        nodes_falsenodeids=node_ids[branches[:, 1]].tolist(),
        target_treeids=tree_ids[leaves[leaf]].tolist(),
        target_nodeids=node_ids[leaves[leaf]].tolist(),
        target_ids=(tree_ids[leaves[leaf]] * width % output_count + value_column).tolist(),
        target_weights=values[leaf, value_column].tolist(),
    )
