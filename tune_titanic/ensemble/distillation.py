"""Distillation of the ensemble into one small MLP, on the training rows and on synthetic rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.ensemble.assembly import read_members_by_split
from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.model import Ensemble, Member, combine_predictions, predict_members
from tune_titanic.ensemble.score_estimation import Score, apply_score_degradation
from tune_titanic.ensemble.synthetic_rows import generate_synthetic_rows
from tune_titanic.learners.base import BUILT_IN_LEARNERS, TrainingResult
from tune_titanic.learners.mlp.distillation import train_student
from tune_titanic.learners.mlp.input_mapping import adapt_params_to_data, build_architecture
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.spec import Architecture, Hyperparameters
from tune_titanic.model_selection.splits import Split
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.utils.arrays import Doubles, Floats
from tune_titanic.utils.parallel import map_in_threads

RetrainFunction = Callable[[Dataset, TrialRecord], TrainingResult]
_STUDENT_HYPERPARAMETERS = Hyperparameters(
    activation="SiLU",
    init="scaled",
    numbers="both",
    value_rates=True,
    embedding="waves",
    frequency=5,
    epochs=16,
    target_scale="plain",
    beta2=0.95,
    weight_decay=0.003,
    learning_rate=0.05,
    schedule="cosine",
    batch_size=128,
)
_STUDENT_SIZES = ((128, 12), (96, 12), (64, 12), (64, 8), (48, 8), (32, 8), (32, 4))
"""Pairs of width and embedding size. The first that is `_MIN_COST_RATIO` times cheaper than the teacher is used."""
_MIN_COST_RATIO = 120
_SYNTHETIC_ROWS_PER_ROW, _SYNTHETIC_ROW_COUNT_RANGE = 30, (10_000, 100_000)
_MAX_CELLS = 30_000_000
_MIN_VALIDATION_ROWS = 1000
_MAX_RETRAINED_TRIALS = 8
_MAX_REPLICA_GROUPS = 5
_BLOCK_ROWS = 1024


def distill_ensemble(
    run_directory: RunDirectory,
    tables: StoredTables,
    manifest: EnsembleManifest,
    teacher: Ensemble,
    retrain: RetrainFunction,
) -> tuple[Ensemble, dict[str, Score]]:
    """Distill `teacher` into one MLP, and return it with its estimated scores.

    The scores are the teacher's, degraded by the loss of equivalent students on rows that their teachers did not train
    on.
    """
    dataset, records = tables.dataset, run_directory.load_records()
    task, hyperparameters = dataset.task, _choose_student_hyperparameters(dataset, teacher, records)
    architecture, validation_teachers = (
        build_architecture(dataset, hyperparameters),
        _build_validation_teachers(run_directory, tables, manifest, records, retrain),
    )

    def predict_soft_targets(members: list[Member], x: Floats) -> Doubles:
        """Predict `x` with `members`, assigning blocks of rows round-robin to groups of their replicas.

        This is several times faster than using all replicas for each row, and the student averages over the groups.
        """
        group_count = min(_MAX_REPLICA_GROUPS, *(member.model.replica_count for member in members))
        replica_groups = [
            [
                replace(
                    member,
                    model=member.model.select_replicas(np.arange(start, member.model.replica_count, group_count)),
                )
                for member in members
            ]
            for start in range(group_count)
        ]

        def predict_block(start: int) -> Doubles:
            group = replica_groups[start // _BLOCK_ROWS % group_count]
            return combine_predictions(
                task, manifest.calibration, predict_members(group, x[start : start + _BLOCK_ROWS])
            )

        return np.concatenate(map_in_threads(predict_block, range(0, len(x), _BLOCK_ROWS)))

    def fit_student(split_and_teachers: tuple[Split, list[Member]]) -> MlpModel:
        (split, members), rng = split_and_teachers, np.random.default_rng(0)
        max_rows = _MAX_CELLS // dataset.x.shape[-1]
        rows = rng.permutation(split.training)[:max_rows]
        synthetic_row_count = min(
            int(np.clip(_SYNTHETIC_ROWS_PER_ROW * len(rows), *_SYNTHETIC_ROW_COUNT_RANGE)), max_rows
        )
        synthetic_x, source_rows = generate_synthetic_rows(
            tables.encoder, training_x := dataset.x[split.view, rows], synthetic_row_count, rng
        )
        x, row_weights = (
            np.vstack([training_x, synthetic_x]),
            dataset.labels.row_weights[np.r_[rows, rows[source_rows]]],
        )
        return train_student(architecture, hyperparameters, x, predict_soft_targets(members, x), row_weights)

    served_splits = [split for split in dataset.plan.get_splits(0) if split.is_served]
    rows = np.unique(np.concatenate([split.training for split in served_splits]))
    final_student, *validation_students = map_in_threads(
        fit_student, [(served_splits[0]._replace(training=rows), teacher.members), *validation_teachers]
    )

    validation_inputs = [dataset.x[split.view, split.validation] for split, _ in validation_teachers]
    labels = dataset.labels[np.concatenate([split.validation for split, _ in validation_teachers])]
    student_predictions = np.concatenate(
        [model.predict(x) for model, x in zip(validation_students, validation_inputs, strict=True)]
    )
    teacher_predictions = np.concatenate(
        [
            predict_soft_targets(members, x)
            for (_, members), x in zip(validation_teachers, validation_inputs, strict=True)
        ]
    )
    decision_rule = manifest.calibration.model_dump(include={"decision_weights", "output_scale", "output_shift"})
    calibration = task.fit_calibration(student_predictions, labels, 1.0).model_copy(update=decision_rule)
    before, after = (
        task.compute_scores(predictions.astype(np.float32), labels, calibration)
        for predictions in (teacher_predictions, student_predictions)
    )
    encoder, column_indices = tables.encoder.select_columns(set(architecture.source))
    source = tuple(np.searchsorted(column_indices, architecture.source).tolist())
    model = MlpModel(Architecture(**dict(architecture) | {"source": source}), final_student.parameters)
    return Ensemble(
        encoder, [Member(0, 1.0, model)], calibration, teacher.id_effects, teacher.user_metric
    ), apply_score_degradation(task, manifest.scores, before, after)


def _choose_student_hyperparameters(dataset: Dataset, teacher: Ensemble, records: list[TrialRecord]) -> Hyperparameters:
    """Return hyperparameters that enable the input families used by over 20% of the weight of `teacher`."""
    member_records = [records[member.trial] for member in teacher.members]
    member_params = [record.hyperparameters if record.learner in BUILT_IN_LEARNERS else {} for record in member_records]
    weights = np.array([0 if member.bases else member.weight + 0.02 for member in teacher.members])
    inputs: dict[str, Any] = {
        name: weights @ [params.get(name, False) for params in member_params] > 0.2 * weights.sum()
        for name in (*get_args(InputFamily), "many_levels")
    }
    column_counts = [params.get("columns", 0) for params in member_params]
    inputs["columns"] = max(column_counts) if weights @ np.equal(column_counts, 0) < 0.2 * weights.sum() else 0
    cost = sum(member.model.cost * member.model.replica_count for member in teacher.members)
    for width, embedding_size in _STUDENT_SIZES:
        hyperparameters = adapt_params_to_data(
            dataset,
            _STUDENT_HYPERPARAMETERS.model_copy(
                update=inputs | {"hidden": (width,) * 3, "embedding_size": embedding_size}
            ),
        )
        if 2 * build_architecture(dataset, hyperparameters).multiplication_count * _MIN_COST_RATIO < cost:
            break
    return hyperparameters


def _build_validation_teachers(
    run_directory: RunDirectory,
    tables: StoredTables,
    manifest: EnsembleManifest,
    records: list[TrialRecord],
    retrain: RetrainFunction,
) -> list[tuple[Split, list[Member]]]:
    """Return splits, each with teachers that did not train on its validation rows.

    If the members share no split, those with the largest weights are retrained on one.
    """
    dataset, plan = tables.dataset, tables.dataset.plan
    if plan.is_shared:
        splits = read_members_by_split(run_directory, tables, manifest, records)[::-1]
        return splits[
            : np.searchsorted(np.cumsum([len(split.validation) for split, _ in splits]), _MIN_VALIDATION_ROWS) + 1
        ]
    shared_dataset = replace(dataset, plan=replace(plan, fixed=plan.get_splits(0), holdout_fraction=None))
    top_trials = sorted(manifest.members, key=lambda trial: -manifest.members[trial])[:_MAX_RETRAINED_TRIALS]
    members = map_in_threads(
        lambda trial: Member(trial, 1 / len(top_trials), retrain(shared_dataset, records[trial]).model), top_trials
    )
    return [(shared_dataset.plan.fixed[0], members)]
