"""The compiled functions that a search needs."""

from tune_titanic.learners.mlp.kernel.entry import draw_batch_indices, predict_outputs, train_net
from tune_titanic.learners.trees.traversal import traverse_trees

ENTRY_POINTS = (train_net, predict_outputs, draw_batch_indices, traverse_trees)
