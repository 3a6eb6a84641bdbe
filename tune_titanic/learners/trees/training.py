"""Incremental training of one trial's trees."""

import math
import time
from collections.abc import Callable

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import CurvePoint, TrainingResult, TrialSpec
from tune_titanic.learners.scoring import Outputs, TrialScorer
from tune_titanic.learners.trees.arrays import TreeArrays, concatenate_trees, stack_replicas
from tune_titanic.learners.trees.model import TreeModel, build_tree_inputs, convert_sums_to_outputs
from tune_titanic.learners.trees.spec import Architecture, Boosting, TreeHyperparameters
from tune_titanic.learners.trees.trainers import ExtraTreesTrainer, LightGbmTrainer, TrainingData, TreeTrainer
from tune_titanic.learners.trees.traversal import add_leaf_values
from tune_titanic.tasks.links import NumericLink

_FOREST_CURVE_POINT_COUNT = 3
_EARLY_STOPPING_CHECKPOINTS = 2
_MIN_RELATIVE_IMPROVEMENT = 1e-4
"""Boosting stops after more than `_EARLY_STOPPING_CHECKPOINTS` checkpoints without this relative improvement."""


class TreeTraining:
    """Trains all splits in lockstep. Boosting keeps the checkpoint with the lowest loss; a forest keeps all trees."""

    def __init__(
        self, dataset: Dataset, spec: TrialSpec, architecture: Architecture, hyperparameters: TreeHyperparameters
    ) -> None:
        self._architecture = architecture
        self._hyperparameters = hyperparameters
        self.scorer = TrialScorer(dataset, spec)
        self.curve: list[CurvePoint] = []
        self.scores: dict[str, float] = {}
        self.train_seconds, self.is_done, self.best_loss = 0.0, False, math.inf
        self._round_count = 0
        self._best_checkpoint: tuple[int, int, Outputs] | None = None

        link, rng = architecture.link, np.random.default_rng([spec.seed, 1])
        targets = link.encode_targets(dataset.labels.y)
        if isinstance(link, NumericLink):
            targets = targets.clip(-link.outlier, link.outlier)
        self._trainers: list[TreeTrainer] = []
        self._scored_inputs = []
        for split, scored_rows in zip(self.scorer.splits, self.scorer.rows, strict=True):
            rows, x = split.training, dataset.x[split.view]
            data = TrainingData(
                inputs=build_tree_inputs(architecture, x[rows])
                * hyperparameters.get_readable_mask(split, np.array(architecture.source)),
                targets=targets[rows],
                row_weights=dataset.labels.row_weights[rows],
                loss=dataset.task.losses[0],
                output_count=architecture.output_count,
                seed=int(rng.integers(2**31)),
            )
            self._trainers.append(
                LightGbmTrainer(data, hyperparameters)
                if isinstance(hyperparameters, Boosting)
                else ExtraTreesTrainer(data, hyperparameters)
            )
            self._scored_inputs.append(build_tree_inputs(architecture, x[scored_rows]))
        self._leaf_sums = [np.zeros((len(rows), architecture.output_count), np.float32) for rows in self.scorer.rows]
        self._trees_by_checkpoint: list[list[TreeArrays | None]] = []

    @property
    def epochs(self) -> float:
        return len(self._trainers) * self._round_count

    def train_until(self, progress: float, interrupted: Callable[[], bool] = lambda: False) -> bool:
        target_round = max(1, round(progress * self._hyperparameters.rounds))
        while self._round_count < target_round and not self.is_done:
            chunk_rounds, start = min(target_round - self._round_count, self._count_chunk_rounds()), time.perf_counter()
            for trainer in self._trainers:
                for _ in range(chunk_rounds):
                    if interrupted():
                        return False
                    trainer.train_round()
            self._round_count += chunk_rounds
            self.train_seconds += time.perf_counter() - start
            self._record_checkpoint()
        return True

    def _count_chunk_rounds(self) -> int:
        """Return the number of rounds until the next checkpoint."""
        if isinstance(self._hyperparameters, Boosting):
            return math.ceil(max(0.5 / self._hyperparameters.learning_rate, self._round_count / 8))
        return math.ceil(self._hyperparameters.rounds / _FOREST_CURVE_POINT_COUNT)

    def _get_tree_weight(self, round_count: int) -> np.float32:
        """Return the weight of each tree: 1 for boosting, and 1 / `round_count` for a forest."""
        return np.float32(1 if isinstance(self._hyperparameters, Boosting) else 1 / round_count)

    def _record_checkpoint(self) -> None:
        self._trees_by_checkpoint.append([trainer.collect_new_trees() for trainer in self._trainers])
        for trees, inputs, split_sums in zip(
            self._trees_by_checkpoint[-1], self._scored_inputs, self._leaf_sums, strict=True
        ):
            if trees:
                add_leaf_values(trees, inputs, split_sums)
        sums = self.scorer.gather_outputs(
            [leaf_sums * self._get_tree_weight(self._round_count) for leaf_sums in self._leaf_sums]
        )
        outputs = sums.apply_link(lambda leaf_sums: convert_sums_to_outputs(self._architecture, leaf_sums))
        link = self._architecture.link
        point, self.scores = self.scorer.score_predictions(self._round_count, outputs.apply_link(link.to_predictions))
        self.curve.append(point)
        loss = self.scorer.compute_corrected_loss(outputs, link)
        if loss < (1 - _MIN_RELATIVE_IMPROVEMENT) * self.best_loss or not isinstance(self._hyperparameters, Boosting):
            self.best_loss, self._best_checkpoint = loss, (len(self.curve), self._round_count, sums)
        assert self._best_checkpoint
        self.is_done = (
            self._round_count == self._hyperparameters.rounds
            or len(self.curve) - self._best_checkpoint[0] > _EARLY_STOPPING_CHECKPOINTS
        )

    def finish_training(self) -> TrainingResult:
        assert self._best_checkpoint
        (checkpoint_count, round_count, sums), link = self._best_checkpoint, self._architecture.link
        factor, offsets = self.scorer.fit_correction(
            sums.apply_link(lambda leaf_sums: convert_sums_to_outputs(self._architecture, leaf_sums)), link
        )
        architecture = self._architecture.model_copy(update={"factor": factor, "offsets": tuple(offsets.tolist())})
        parameters = stack_replicas(
            [
                concatenate_trees(list(filter(None, parts)))
                for parts in zip(*self._trees_by_checkpoint[:checkpoint_count], strict=True)
            ]
        )
        parameters["values"] *= self._get_tree_weight(round_count)
        predictions = sums.apply_link(
            lambda leaf_sums: link.to_predictions(convert_sums_to_outputs(architecture, leaf_sums))
        )
        return self.scorer.build_result(TreeModel(architecture, parameters), predictions, round_count)
