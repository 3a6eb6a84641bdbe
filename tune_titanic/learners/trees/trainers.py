"""Training of one split's trees with LightGBM or scikit-learn."""

import re
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import LibraryError
from tune_titanic.learners.trees.arrays import TreeArrays, concatenate_trees
from tune_titanic.learners.trees.spec import Boosting, TreeHyperparameters
from tune_titanic.utils.arrays import Doubles, Floats

_MAX_BIN_COUNT = 255


class TrainingData(NamedTuple):
    """A split's training rows."""

    inputs: Floats
    targets: Floats
    row_weights: Doubles
    loss: str
    output_count: int
    seed: int

    @property
    def is_classification(self) -> bool:
        return self.loss == "cross-entropy"


class TreeTrainer(Protocol):
    def train_round(self) -> None:
        """Train one boosting round, or one tree of a forest."""

    def collect_new_trees(self) -> TreeArrays | None:
        """Return the trees trained since the last call, or None if there are none."""


def _pad_to_outputs(values: NDArray[np.floating], data: TrainingData) -> NDArray[np.floating]:
    """Pad single-output `values` to two outputs.

    A library's single output is the second of two classes, or a numeric prediction without its expected error.
    """
    if data.output_count > 2:
        return values
    return np.pad(values, ((0, 0), (1, 0) if data.is_classification else (0, 1)))


class LightGbmTrainer:
    def __init__(self, data: TrainingData, hyperparameters: Boosting) -> None:
        try:
            import lightgbm
        except (ImportError, OSError) as error:  # on macOS it needs Homebrew's libomp
            raise LibraryError(f"LightGBM: {error}") from error

        multiclass_options = (
            {"objective": "multiclass", "num_class": data.output_count} if data.output_count > 2 else {}
        )
        options = {
            "objective": {"cross-entropy": "binary", "squared-error": "l2", "absolute-error": "l1"}[data.loss],
            "learning_rate": hyperparameters.learning_rate,
            "num_leaves": hyperparameters.leaves,
            "min_data_in_leaf": hyperparameters.leaf_rows,
            "feature_fraction": hyperparameters.column_share,
            "bagging_fraction": hyperparameters.row_share if hyperparameters.row_share * len(data.targets) >= 2 else 1,
            "bagging_freq": 1,
            "lambda_l2": hyperparameters.l2,
            "extra_trees": hyperparameters.random_splits,
            "max_delta_step": 2 if data.is_classification else 0,  # bounds the leaf values of rare classes
            "max_bin": _MAX_BIN_COUNT,
            "use_missing": False,
            "seed": data.seed,
            "num_threads": 1,
            "force_col_wise": True,
            "metric": "None",
            "verbosity": -1,
        } | multiclass_options
        lightgbm_dataset = lightgbm.Dataset(data.inputs, data.targets, weight=data.row_weights, params=options)
        self._booster = lightgbm.Booster(options, lightgbm_dataset)
        self._training_data = data._replace(inputs=data.inputs[:0].copy())
        self._collected_round_count = 0

    def train_round(self) -> None:
        self._booster.update()

    def collect_new_trees(self) -> TreeArrays | None:
        start, self._collected_round_count = self._collected_round_count, self._booster.current_iteration()
        if start == self._collected_round_count:  # LightGBM found no further split
            return None
        text = self._booster.model_to_string(num_iteration=-1, start_iteration=start)

        def parse_field(name: str, dtype: type = int) -> NDArray[Any]:
            return np.array(" ".join(re.findall(rf"\n{name}=(.*)", text)).split(), dtype)

        # The internal nodes of all trees precede all leaves. LightGBM numbers a tree's leaves from -1 down.
        leaf_counts, values = parse_field("num_leaves"), parse_field("leaf_value", float)
        internal_counts = leaf_counts - 1
        first_internal = internal_counts.cumsum() - internal_counts
        first_leaf = internal_counts.sum() + leaf_counts.cumsum() - leaf_counts
        local_children = np.stack([parse_field("left_child"), parse_field("right_child")], axis=1)
        branches = np.where(
            local_children < 0,
            first_leaf.repeat(internal_counts)[:, None] + ~local_children,
            first_internal.repeat(internal_counts)[:, None] + local_children,
        )
        return TreeArrays.from_nodes(
            np.where(internal_counts, first_internal, first_leaf),
            np.pad(parse_field("split_feature"), (0, len(values)), constant_values=-1),
            np.pad(parse_field("threshold", float), (0, len(values))),
            np.pad(branches, ((0, len(values)), (0, 0))),
            _pad_to_outputs(values[:, None], self._training_data),
        )


class ExtraTreesTrainer:
    def __init__(self, data: TrainingData, hyperparameters: TreeHyperparameters) -> None:
        from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

        tree_class = ExtraTreeClassifier if data.is_classification else ExtraTreeRegressor
        self._random_state, self._row_fraction = np.random.RandomState(data.seed), hyperparameters.row_share
        self._tree = tree_class(
            min_samples_leaf=hyperparameters.leaf_rows,
            max_features=hyperparameters.column_share,
            random_state=self._random_state,
        )
        self._training_data = data._replace(inputs=np.asfortranarray(data.inputs))
        self._new_trees: list[TreeArrays] = []

    def train_round(self) -> None:
        data, row_weights = self._training_data, self._training_data.row_weights
        if self._row_fraction < 1:  # scikit-learn skips rows with zero weight
            row_weights = row_weights * (
                self._random_state.permutation(len(row_weights)) < self._row_fraction * len(row_weights)
            )
        tree = self._tree.fit(data.inputs, data.targets, row_weights, check_input=False).tree_
        leaf_means = tree.value[tree.feature < 0, 0]
        values = np.zeros((len(leaf_means), data.output_count))
        values[:, self._tree.classes_.astype(int) if data.is_classification else [0]] = leaf_means
        branches = np.stack([tree.children_left, tree.children_right], axis=1)
        self._new_trees.append(TreeArrays.from_nodes([0], tree.feature, tree.threshold, branches, values))

    def collect_new_trees(self) -> TreeArrays | None:
        new_trees, self._new_trees = self._new_trees, []
        return concatenate_trees(new_trees)
